#ifndef NANHOUND_TRACER_TRACER_H_
#define NANHOUND_TRACER_TRACER_H_

#include <ATen/core/Tensor.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "proto/options.pb.h"
#include "tracer/base/locks.h"
#include "tracer/damage/damage_detector.h"
#include "tracer/damage/failure_analyzer.h"
#include "tracer/finding/finding_builder.h"
#include "tracer/finding/magnitude_history.h"
#include "tracer/fix_applier.h"
#include "tracer/record/recorder.h"
#include "tracer/record/undo_writer.h"
#include "tracer/record/window.h"

namespace nanhound {

// The tensor of a TensorImpl*, which Python gives as `Tensor._cdata`.
inline at::Tensor TensorFromHandle(void* handle) {
  using Pointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  return at::Tensor(
      Pointer::reclaim_copy(static_cast<c10::TensorImpl*>(handle)));
}

// One traced stretch of a process: its tape, its findings and its trace file.
//
// Thread-safe. No method throws or fails the program: a fault inside is counted
// under coverage. An Op from Begin() must go back through End(), Fail() or
// Discard(), since freeing it needs the lock.
class Tracer {
 public:
  // Null if the process is not being traced.
  static std::shared_ptr<Tracer> Active();
  static absl::Status Start(const pb::Options& options);
  // Settles every verdict and closes the trace.
  static void Stop();

  Tracer(const pb::Options& options, std::unique_ptr<FixApplier> fixer);

  // Whether ops must run untouched for now, as during a CUDA graph capture.
  bool IsPaused();
  void CountOp() { ops_.fetch_add(1, std::memory_order_relaxed); }
  const std::string& run_id() const { return options_.run_id(); }
  FixApplier* fixer() const { return fix_applier_.get(); }

  // Null if the op cannot be traced. Unless `may_copy`, it allocates no
  // tensors.
  Shared<Op> Begin(const OpContext& context, Arguments arguments, bool promoted,
                   bool may_copy);
  void End(Shared<Op> op, Arguments arguments, Arguments results);
  // With no `op`, one is made from `context`, and from `arguments` if any.
  void Fail(Shared<Op> op, const OpContext& context, Arguments arguments,
            const std::string& message);
  void Discard(Shared<Op> op);
  // The op ran out of memory. True if memory was given back, and its generator
  // rewound, so that it is worth running again.
  bool ReleaseForRetry(Shared<Op> op, Arguments arguments);
  void NoteAllocation(const OpContext& context, Arguments results);

  // A non-finite `tensor` is damage of `role.type`, unless it takes the place
  // of a `replaced` one that was non-finite too.
  void Check(const at::Tensor& tensor, Role role, const at::Tensor& replaced);
  // From now on, so is an op that makes `tensor` non-finite.
  void Watch(const at::Tensor& tensor, Role role);
  // The storage is about to be resized, or has moved into shared memory.
  void LetGo(const c10::Storage& storage);
  void EndStep();
  void NoteLoss(double loss);
  void Miss(absl::string_view what, absl::string_view remedy, uint64_t count);
  // Frees all that the window holds.
  void ReleaseMemory();
  // Pauses nest. While paused, it holds no tensor and makes no CUDA call.
  void Pause();
  void Resume() { --pauses_; }
  // The process only prepares data: it keeps little, and has no incidents.
  void BecomeWorker();
  void ReportException(pb::Finding exception, const std::string& messages);

  // The message of an incident that is now the caller's to raise.
  std::optional<std::string> TakeIncident();

 private:
  void Guarded(absl::FunctionRef<void()> action);
  void Recover(const char* cause);
  Shared<Op> NewOp(const OpContext& context);
  void Append(Shared<Op> op);
  void Settle();
  void WriteSummary(bool finished);

  const pb::Options options_;
  const std::unique_ptr<FixApplier> fix_applier_;
  std::atomic<uint64_t> ops_ = 0;
  std::atomic<int> pauses_ = 0;
  std::atomic<int> gpu_index_ = -1;
  std::atomic<bool> ended_ = false;
  std::atomic<bool> incident_due_ = false;

  // The rest is guarded by the mutex. Members that hold ops come after the
  // pool, the ledgers, the storages and the verdicts, which must outlive them.
  GilAwareMutex mutex_;
  Pool pool_;
  Ledgers ledgers_;
  Coverage coverage_;
  StorageTable storages_;
  ScanQueue scans_;
  TraceOutput output_;
  FindingBuilder findings_;
  MagnitudeHistory history_;
  DamageDetector damage_;
  Window window_;
  UndoWriter undo_writer_;
  Recorder recorder_;
  FailureAnalyzer failures_;
  int64_t step_ = 0;
  bool samples_step_;
  uint64_t bytes_before_step_ = 0;
  uint64_t foreign_launches_before_;
  uint32_t summarised_findings_ = 0;
  int faults_ = 0;
  bool worker_ = false;
  bool distributed_ = false;
  std::optional<double> last_loss_;
  std::string raised_;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_TRACER_H_
