#ifndef NANHOUND_TRACER_TRACER_H_
#define NANHOUND_TRACER_TRACER_H_

#include <ATen/core/Tensor.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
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
#include "tracer/session.h"

namespace nanhound {

// Follows each op on a tape, finds the damage and writes the trace. Both `run`
// and `watch` get their findings from it. session.h has the contracts.
class Tracer final : public Session {
 public:
  // In a program with no Python, `stop` is called before CUDA shuts down.
  Tracer(const pb::Options& options, std::unique_ptr<FixApplier> fix_applier,
         void (*stop)());

  Tracer& tracer() override { return *this; }
  void Begin(TracedCall& call) override;
  void End(TracedCall& call, Arguments results) override;
  void Fail(TracedCall& call, const std::string& message) override;
  bool ReleaseForRetry(TracedCall& call) override;
  void NoteAllocation(const OpContext& context, Arguments results) override;
  GraphMode BeginGraph(TracedCall& call, InputsToKeep kept) override;
  void NoteCapture() override;
  void Check(const OpContext& context, const at::Tensor& tensor, Role role,
             const at::Tensor& replaced) override;
  void SetRole(const at::Tensor& tensor, Role role) override;
  bool BeforeUpdate(Update& update) override;
  void AfterUpdate(absl::Span<const at::Tensor> parameters) override;
  void EndStep() override;
  void LetGo(const c10::Storage& storage, bool for_good) override;
  void ReleaseMemory() override;
  void BecomeWorker() override;
  void ReportException(ProgramError error) override;
  void EndTest(bool failed) override;
  bool Finish() override;

  // Whether ops must run untouched for now, as during a CUDA graph capture.
  bool IsPaused() const {
    if (pauses_ > 0 || ended_) return true;
    const int gpu = gpu_index_;
    return gpu >= 0 && IsCapturingOn(c10::Device(c10::kCUDA, gpu));
  }
  // Pauses nest. While paused, it makes no CUDA call.
  void Pause() { ++pauses_; }
  void Resume() { --pauses_; }
  void CountOps(uint64_t count) {
    ops_.fetch_add(count, std::memory_order_relaxed);
  }
  const std::string& run_id() const { return options_.run_id(); }
  FixApplier* fixer() const { return fix_applier_.get(); }
  // For a call that was begun, and may not have ended.
  void Discard(TracedCall& call);
  // The program is about to read a number from a tensor.
  void BeforeRead();
  void NoteLoss(double loss);
  void NoteSkippedUpdate();
  // `steps` are those that the optimizer had done, if it counts them.
  void NoteResume(std::optional<int64_t> steps);
  void BeginTest(const std::string& name);
  // A DataLoader's tensors, for these `samples`. Each has the samples
  // along its first dimension, unless `rows` has the one that it belongs to.
  void NoteBatch(absl::Span<const at::Tensor> tensors,
                 absl::Span<const int64_t> rows, Samples samples);
  bool has_batches() const {
    return has_batches_.load(std::memory_order_relaxed);
  }
  // For an op outside any module, which may prepare a batch. A trainer may do
  // that steps before it uses the batch.
  void NoteBatchUse(const TracedCall& call, Arguments results);
  // See Batches::ViewOf().
  BatchView BatchOf(const at::Tensor& tensor);
  // For the summaries from now on.
  void SetSeries(std::vector<pb::Series> series);
  void Miss(Gap gap, absl::string_view cause);
  void Miss(absl::string_view what, absl::string_view remedy, uint64_t count);
  static bool incident_due() {
    return incident_due_.load(std::memory_order_relaxed);
  }
  // The message of an incident that is now the caller's to raise.
  std::optional<std::string> TakeIncident();

  // For what a graph would overwrite or free, and a rerun needs.
  int64_t RoomToKeep(c10::Device device, bool at_each_step);
  // These follow a compiled graph that was traced.
  // See step_checks.h. It waits for the device.
  uint64_t SignatureOf(absl::Span<const at::Tensor> tensors);
  // The graph has written the tensor. `before` is a copy of its storage from
  // before that, which takes over its past; or else it is undefined.
  void NoteGraphWrite(const at::Tensor& tensor, const at::Tensor& before);

  // The rest is for a Watcher, which shows it only some stretches of ops.
  int64_t step() const { return step_; }
  bool samples_step() const { return samples_step_; }  // For the history.
  // See FindingBuilder for these two.
  bool has_incident();
  uint64_t damage_count();
  uint64_t ops() const { return ops_.load(std::memory_order_relaxed); }
  bool ended() const { return ended_; }
  enum class Stretch {
    kRoutine,  // It holds little memory.
    kRerun,    // The kernels that are launched are not the program's.
    kSuspect,
  };
  void BeginStretch(Stretch stretch);
  // Launches are logged from now on, in every stretch. Even while it logs none,
  // CUPTI slows each launch, so it is not started before there is a reason.
  void FollowLaunches(c10::Device gpu);
  // Waits for every verdict.
  void Drain();
  // The ops that come next will not be seen, so it forgets what it has held.
  void EndStretch();
  // Since then, a backward pass has given finite gradients.
  void NoteGoodGradients();
  // In place of Begin(), for an op that is not traced but may assert on a GPU.
  // With `wait`, it returns whether the op is bound to.
  bool Guard(TracedCall& call, bool wait);
  // See StorageTable::HandOver.
  void HandOver(const c10::Storage& from, const c10::Storage& to);
  // See Batches::AddTwin.
  void NoteTwin(const c10::StorageImpl* owner, int64_t begin,
                const c10::Storage& twin);
  Role RoleOf(const c10::Storage& storage, const Extent& extent);
  bool MustNotHold(const c10::Storage& storage);
  // The program uses the device. Returns how much memory that has.
  int64_t UseDevice(c10::Device device);
  // Waits for the GPU. If a kernel has failed, it reports that and ends.
  void CheckGpu();
  // For a finding that it did not make itself.
  void Save(Draft draft, uint64_t site);
  void RepeatLastIncident();
  void Fault(Gap gap, absl::string_view cause);

 private:
  // Runs `action` under the lock, unless tracing has ended, and swallows what
  // it throws.
  void Guarded(absl::FunctionRef<void()> action) ABSL_LOCKS_EXCLUDED(mutex_);
  void Recover(const std::exception& error)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void UseGpu(c10::Device gpu) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AppendCheck(Shared<Op> check) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Shared<Op> NewOp(const OpContext& context)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Append(Shared<Op> op) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void CheckGradients(const Update& update)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Takes the norms from those that are in, and decides if copies are needed.
  void ReadVerdicts(Update& update) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // False unless `from` is a whole tensor of a batch, on the CPU.
  bool NoteBatchCopy(const at::Tensor& from, const at::Tensor& to)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Settle() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void WriteSummary(bool finished) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Of the process's one tracer.
  static inline std::atomic<bool> incident_due_ = false;

  const pb::Options options_;
  // The hook reads these at every op.
  const std::unique_ptr<FixApplier> fix_applier_;
  void (*const stop_)();
  std::atomic<uint64_t> ops_ = 0;
  std::atomic<int> pauses_ = 0;
  std::atomic<int> gpu_index_ = -1;
  std::atomic<bool> ended_ = false;
  std::atomic<bool> has_batches_ = false;
  std::atomic<bool> scaler_will_wait_ = false;
  std::atomic<bool> let_some_go_for_good_ = false;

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
  // These two are written under the lock.
  std::atomic<int64_t> step_ = 0;
  std::atomic<bool> samples_step_;
  uint64_t bytes_before_step_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t foreign_launches_before_ ABSL_GUARDED_BY(mutex_);
  uint64_t ops_at_next_summary_ ABSL_GUARDED_BY(mutex_) = 0;
  std::chrono::steady_clock::time_point summarised_at_ ABSL_GUARDED_BY(mutex_);
  uint32_t summarised_findings_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t reruns_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t skipped_updates_ ABSL_GUARDED_BY(mutex_) = 0;
  bool wants_launches_ ABSL_GUARDED_BY(mutex_);  // And is not getting them.
  bool follows_launches_ ABSL_GUARDED_BY(mutex_) = false;
  bool update_needs_no_copies_ ABSL_GUARDED_BY(mutex_) = false;
  int faults_ ABSL_GUARDED_BY(mutex_) = 0;
  bool update_may_hide_writes_ ABSL_GUARDED_BY(mutex_) = false;
  bool worker_ ABSL_GUARDED_BY(mutex_) = false;
  bool saw_backward_ ABSL_GUARDED_BY(mutex_) = false;
  bool distributed_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<double> last_loss_ ABSL_GUARDED_BY(mutex_);
  std::vector<pb::Series> series_ ABSL_GUARDED_BY(mutex_);
  std::string raised_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_TRACER_H_
