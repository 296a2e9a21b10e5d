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

  Tracer(const pb::Options& options, std::unique_ptr<FixApplier> fix_applier);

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
  // With `for_good`, later ops do not hold it either.
  void LetGo(const c10::Storage& storage, bool for_good = false);
  void EndStep();
  void NoteLoss(double loss);
  void Miss(Gap gap, absl::string_view cause);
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
  // Runs `action` under the lock, unless tracing has ended, and swallows what
  // it throws.
  void Guarded(absl::FunctionRef<void()> action) ABSL_LOCKS_EXCLUDED(mutex_);
  // Settles and closes the trace. False if the device was lost.
  bool Finish();
  void Recover(const std::exception& error)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Shared<Op> NewOp(const OpContext& context)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Append(Shared<Op> op) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Settle() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void WriteSummary(bool finished) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const pb::Options options_;
  const std::unique_ptr<FixApplier> fix_applier_;
  std::atomic<uint64_t> ops_ = 0;
  std::atomic<int> pauses_ = 0;
  std::atomic<int> gpu_index_ = -1;
  std::atomic<bool> ended_ = false;
  std::atomic<bool> incident_due_ = false;

  // Members that hold ops come after the pool, the ledgers, the storages and
  // the scans, which must outlive them.
  GilAwareMutex mutex_;
  Pool pool_ ABSL_GUARDED_BY(mutex_);
  Ledgers ledgers_ ABSL_GUARDED_BY(mutex_);
  Coverage coverage_ ABSL_GUARDED_BY(mutex_);
  StorageTable storages_ ABSL_GUARDED_BY(mutex_);
  ScanQueue scans_ ABSL_GUARDED_BY(mutex_);
  TraceOutput output_ ABSL_GUARDED_BY(mutex_);
  FindingBuilder findings_ ABSL_GUARDED_BY(mutex_);
  MagnitudeHistory history_ ABSL_GUARDED_BY(mutex_);
  DamageDetector damage_ ABSL_GUARDED_BY(mutex_);
  Window window_ ABSL_GUARDED_BY(mutex_);
  UndoWriter undo_writer_ ABSL_GUARDED_BY(mutex_);
  Recorder recorder_ ABSL_GUARDED_BY(mutex_);
  FailureAnalyzer failures_ ABSL_GUARDED_BY(mutex_);
  int64_t step_ ABSL_GUARDED_BY(mutex_) = 0;
  bool samples_step_ ABSL_GUARDED_BY(mutex_);
  uint64_t bytes_before_step_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t foreign_launches_before_ ABSL_GUARDED_BY(mutex_);
  uint64_t ops_at_next_summary_ ABSL_GUARDED_BY(mutex_) = 0;
  uint32_t summarised_findings_ ABSL_GUARDED_BY(mutex_) = 0;
  int faults_ ABSL_GUARDED_BY(mutex_) = 0;
  bool worker_ ABSL_GUARDED_BY(mutex_) = false;
  bool saw_backward_ ABSL_GUARDED_BY(mutex_) = false;
  bool distributed_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<double> last_loss_ ABSL_GUARDED_BY(mutex_);
  std::string raised_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_TRACER_H_
