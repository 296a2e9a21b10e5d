// A step's ops are a function of its inputs and its generators' states, so a
// list of them is enough to run the step again. Logging has to cost next to
// nothing, so an entry is only a known call and the storages of its tensors, in
// flat arrays that are reused from step to step. The log holds no tensor but
// the inputs. Views are not logged: each tensor is noted as a layout in a
// storage. Not thread-safe.
#ifndef NANHOUND_TRACER_STEP_LOG_STEP_LOG_H_
#define NANHOUND_TRACER_STEP_LOG_STEP_LOG_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "tracer/record/traced_call.h"
#include "tracer/step_log/call_table.h"
#include "tracer/step_log/step_storages.h"

namespace nanhound {

using LoggedTensors = absl::InlinedVector<LoggedTensor, 4>;

class StepLog {
 public:
  // The pointees must outlive it.
  StepLog(StepStorages::Host* host, Scanners* scanners)
      : storages_(host, scanners) {}

  // Before an op that may write its arguments.
  void BeforeWrites(const TracedCall& call);
  // After an op. One that cannot be run again is left out, and what it wrote
  // becomes an input of the step, with the op as its allocation(). Else it
  // returns the op's tensor arguments, which last until the next call.
  absl::Span<const TensorUse> AddOp(const TracedCall& call, Arguments results);
  // A compiled graph frees its inputs as it goes, so it is added before it
  // runs, with no results. This adds those, unless another entry has come in
  // between.
  void AddGraphResults(absl::Span<const at::Tensor> results);
  void LeaveOut(const TracedCall& call);
  // False if the op could not be logged.
  bool AddFailedOp(const TracedCall& call, const std::string& message);
  void AddAllocation(const OpContext& context, Arguments results);
  // The new entry, or kNone if the tensor could not be logged.
  uint32_t AddCheck(const OpContext& context, const at::Tensor& tensor,
                    Role role, const at::Tensor& replaced);
  void AddRole(const at::Tensor& tensor, Role role);
  void Clear();

  StepStorages& storages() { return storages_; }
  const StepStorages& storages() const { return storages_; }
  // Whether a logged op cast the tensor's integers from floats.
  bool IsFromFloat(const at::Tensor& tensor) const;

  uint32_t size() const { return size_; }
  LogEntry operator[](uint32_t entry) const;
  LoggedTensors ArgumentsOf(uint32_t entry) const;
  LoggedTensors ResultsOf(uint32_t entry) const;
  c10::IntArrayRef SizesOf(const LoggedTensor& tensor) const {
    return calls_.SizesOf(tensor);
  }
  c10::IntArrayRef StridesOf(const LoggedTensor& tensor) const {
    return calls_.StridesOf(tensor);
  }
  // An op's arguments, with `tensor(logged)` for each tensor.
  Stack StackOf(
      uint32_t entry,
      absl::FunctionRef<at::Tensor(const LoggedTensor&)> tensor) const;
  // A random op's generator state, or a failed op's message; else None.
  c10::IValue ExtraOf(uint32_t entry) const { return ObjectOf(entry, kNone); }
  // Of the op that allocated a storage and left it for others to fill, or that
  // made it and was left out.
  struct Allocation {
    OpContext context;
    uint64_t sequence = 0;  // See NextSequenceNumber().
  };
  const Allocation& allocation(uint32_t index) const {
    return allocations_[index];
  }

 private:
  struct Entry {
    uint64_t key = 0;
    uint32_t call = kNone;
    uint32_t storages = 0;     // Where those of its tensors begin.
    uint32_t module_call = 0;  // OpContext::call.
  };
  // What the table of calls leaves out.
  struct Object {
    uint32_t entry = 0;
    uint32_t slot = 0;  // Among the arguments; kNone for the extra.
    c10::IValue value;
  };

  void Begin(const LogEntry& entry);
  void AddUse(const c10::TensorImpl* tensor, int64_t offset, StorageId storage,
              bool written);
  bool AddArguments(const TracedCall& call, bool has_run);
  bool AddList(const c10::IValue& list, Access access, const OpTraits& kind,
               size_t slot);
  bool AddArgument(const at::Tensor& tensor, Access access,
                   const OpTraits* kind, size_t slot);
  void AddResult(const at::Tensor& tensor);
  void Commit(const LogEntry& entry, Arguments arguments, size_t results);
  void Abandon();
  void NoteWrites(const OpTraits& kind, size_t arguments);
  bool IsUnwritten(const at::Tensor& tensor) const;
  LoggedTensors TensorsBetween(uint32_t entry, uint32_t begin,
                               uint32_t end) const;
  c10::IValue ObjectOf(uint32_t entry, uint32_t slot) const;

  // Of the entry that is being added.
  uint64_t key_ = 0;
  std::vector<TensorUse> uses_;

  uint32_t size_ = 0;
  // Past `size_`, those of the last step, whose calls are likely to come again.
  std::vector<Entry> entries_;
  std::vector<StorageId> storage_ids_;
  StepStorages storages_;
  std::vector<Object> objects_;
  std::vector<Allocation> allocations_;
  CallTable calls_;
};

// Visits the entry's arguments and results that lie in a storage.
template <typename Visit>
void ForEachStored(const StepLog& log, uint32_t entry, Visit&& visit) {
  for (const auto& tensors : {log.ArgumentsOf(entry), log.ResultsOf(entry)}) {
    for (const LoggedTensor& tensor : tensors) {
      if (tensor.storage != kNone) visit(tensor);
    }
  }
}

}  // namespace nanhound

#endif  // NANHOUND_TRACER_STEP_LOG_STEP_LOG_H_
