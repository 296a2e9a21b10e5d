// A step's ops are a function of its inputs and its generators' states, so a
// list of them is enough to run the step again. Logging has to cost next to
// nothing, so the list is a few flat arrays that are reused from step to step,
// and it holds no tensor but the inputs. Views are not logged: each tensor is
// noted as a layout in a storage. Not thread-safe.
#ifndef NANHOUND_TRACER_STEP_LOG_STEP_LOG_H_
#define NANHOUND_TRACER_STEP_LOG_STEP_LOG_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "tracer/record/traced_call.h"
#include "tracer/step_log/step_storages.h"

namespace nanhound {

struct LoggedTensor {
  int64_t offset = 0;
  StorageId storage = kNone;  // If it has no elements, or they are not used.
  uint32_t dims = 0;          // See StepLog::SizesOf().
  c10::Device device = c10::kCPU;
  c10::ScalarType dtype = at::kFloat;
  uint8_t rank = 0;
  bool conjugate = false;
  bool negative = false;
  bool written = false;
};

struct LogEntry {
  enum class Type : uint8_t {
    kOp,
    kFailedOp,
    kCheck,  // Of its first tensor, which replaces the second if there is one.
    kRole,
  };

  OpContext context;
  Role role;
  // Where its values, tensor arguments and results begin. Each ends where the
  // next begins.
  uint32_t values = 0;
  uint32_t arguments = 0;
  uint32_t results = 0;
  Activity activity = Activity::kNone;
  Type type = Type::kOp;
  bool promoted = false;
  bool autocast_enabled = false;
};

class StepLog {
 public:
  // The pointees must outlive it.
  StepLog(StepStorages::Host* host, Scanners* scanners);

  // Before an op that may write its arguments.
  void BeforeWrites(const TracedCall& call);
  // After an op. One that cannot be run again is left out, and what it wrote
  // becomes an input of the step.
  void AddOp(const TracedCall& call, Arguments results);
  // A compiled graph frees its inputs as it goes, so it is added before it
  // runs, with no results. This adds those, unless another entry has come in
  // between.
  void AddGraphResults(Arguments results);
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

  uint32_t size() const { return entries_.size(); }
  const LogEntry& operator[](uint32_t entry) const { return entries_[entry]; }
  absl::Span<const LoggedTensor> ArgumentsOf(uint32_t entry) const;
  absl::Span<const LoggedTensor> ResultsOf(uint32_t entry) const;
  c10::IntArrayRef SizesOf(const LoggedTensor& tensor) const {
    return {dims_.data() + tensor.dims, tensor.rank};
  }
  c10::IntArrayRef StridesOf(const LoggedTensor& tensor) const {
    return {dims_.data() + tensor.dims + tensor.rank, tensor.rank};
  }
  // An op's arguments, with `tensor(logged)` for each tensor.
  Stack StackOf(
      uint32_t entry,
      absl::FunctionRef<at::Tensor(const LoggedTensor&)> tensor) const;
  // A random op's generator state, or a failed op's message; else None.
  c10::IValue ExtraOf(uint32_t entry) const;
  // Of the op that allocated a storage and left it for others to fill.
  const OpContext& allocation(uint32_t index) const {
    return allocations_[index];
  }

 private:
  void Begin(LogEntry entry);
  void Abandon();
  bool AddArguments(const TracedCall& call, bool has_run);
  bool AddArgument(const at::Tensor& tensor, Access access, const OpInfo* op,
                   size_t slot);
  LoggedTensor& AddLayout(const at::Tensor& tensor);
  void AddResults(Arguments results);
  void NoteWrites(const OpTraits& kind);

  // It stands for each tensor among `values_`.
  const c10::IValue placeholder_;
  StepStorages storages_;
  std::vector<LogEntry> entries_;
  std::vector<c10::IValue> values_;
  std::vector<LoggedTensor> tensors_;
  std::vector<int64_t> dims_;
  std::vector<OpContext> allocations_;
};

// Visits the entry's arguments and results that lie in a storage.
template <typename Visit>
void ForEachStored(const StepLog& log, uint32_t entry, Visit&& visit) {
  for (const auto tensors : {log.ArgumentsOf(entry), log.ResultsOf(entry)}) {
    for (const LoggedTensor& tensor : tensors) {
      if (tensor.storage != kNone) visit(tensor);
    }
  }
}

}  // namespace nanhound

#endif  // NANHOUND_TRACER_STEP_LOG_STEP_LOG_H_
