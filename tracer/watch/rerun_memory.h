// A rerun must leave the program's tensors alone, and fit in what the step has
// freed. So it has storages of its own, each of which lives from its first use
// to its last. Not thread-safe.
#ifndef NANHOUND_TRACER_WATCH_RERUN_MEMORY_H_
#define NANHOUND_TRACER_WATCH_RERUN_MEMORY_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "tracer/step_log/step_log.h"
#include "tracer/tracer.h"

namespace nanhound {

// Its methods run ops, and throw if memory runs out.
class RerunMemory {
 public:
  // For the entries before `end`. The log and the tracer must outlive it.
  RerunMemory(const StepLog& log, uint32_t end, Tracer* tracer);

  // Undefined if its storage is lost.
  at::Tensor Get(const LoggedTensor& logged);
  at::Tensor Zeros(const LoggedTensor& logged) const;
  // Takes an op's result. False if it is not laid out as the program's was.
  bool Put(const LoggedTensor& logged, const at::Tensor& result);
  // The entry could not be run.
  void LoseWritesOf(uint32_t entry);
  // Lets go of the storages that no later entry uses. It first shows `visit`
  // those that are its own.
  void Retire(uint32_t entry,
              absl::FunctionRef<void(StorageId, const c10::Storage&)> visit);
  // Moves to the host some of what the entry does not use. False if there is
  // nothing left to move.
  bool Spill(uint32_t entry);

  // Whether an input was missing, so that zeros or nothing stood in for it.
  bool lacked_input() const { return lacked_input_; }

 private:
  struct Slot {
    c10::Storage storage;
    // Once it is retired, for as long as the tracer holds it.
    std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> retired;
    uint32_t last_use = kNone;
    bool written = false;
    bool lost = false;
    bool is_programs = false;
  };

  void Fill(const LoggedTensor& logged, Slot& slot);
  void RepeatLaunch(StorageId filled);
  int64_t AddressInRerun(int64_t address, StorageId filled) const;
  void Move(Slot& slot, c10::Device device, int64_t bytes);

  const StepLog& log_;
  Tracer* const tracer_;
  std::vector<Slot> slots_;
  bool lacked_input_ = false;
};

// All of the storage, as elements of `dtype`.
at::Tensor ElementsOf(const c10::Storage& storage, c10::ScalarType dtype);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_WATCH_RERUN_MEMORY_H_
