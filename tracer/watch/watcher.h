// Tracing every op costs too much to leave on. A Watcher only logs the ops and
// checks a few tensors a step. When a check fails, it has the tracer catch up
// by a rerun of the log, and hands it the ops that follow. So findings come
// from the same rules as in `run`. It also lets the tracer have the sampled
// steps.
#ifndef NANHOUND_TRACER_WATCH_WATCHER_H_
#define NANHOUND_TRACER_WATCH_WATCHER_H_

#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "proto/options.pb.h"
#include "tracer/base/locks.h"
#include "tracer/session.h"
#include "tracer/step_log/step_checks.h"
#include "tracer/step_log/step_log.h"
#include "tracer/tracer.h"
#include "tracer/watch/early_check.h"
#include "tracer/watch/failure_policy.h"

namespace nanhound {

// session.h has the contracts. Its lock is taken before the tracer's.
class Watcher final : public Session, private StepStorages::Host {
 public:
  Watcher(const pb::Options& options, std::unique_ptr<Tracer> tracer);

  Tracer& tracer() override { return *tracer_; }
  void Begin(TracedCall& call) override;
  void End(TracedCall& call, Arguments results) override;
  void Fail(TracedCall& call, const std::string& message) override;
  bool ReleaseForRetry(TracedCall& call) override;
  void NoteAllocation(const OpContext& context, Arguments results) override;
  GraphMode BeginGraph(TracedCall& call, InputsToKeep kept) override;
  void EndGraph(absl::Span<const at::Tensor> results) override;
  void NoteCapture() override;
  void TraceFromHere() override;
  void Check(const OpContext& context, const at::Tensor& tensor, Role role,
             const at::Tensor& replaced) override {
    CheckAndRead(context, tensor, role, replaced, nullptr);
  }
  LossValue CheckAndReadLoss(const OpContext& context,
                             const at::Tensor& loss) override;
  void SetRole(const at::Tensor& tensor, Role role) override;
  void ExpectUpdate(const Update& update) override;
  bool BeforeUpdate(Update& update) override;
  bool IgnoresUpdate() const override { return updating_ && !tracing_; }
  void AfterUpdate(absl::Span<const at::Tensor> parameters) override;
  Draft EncodeLoggedStep(const Update& update, int64_t most_bytes) override;
  void EndStep() override;
  void LetGo(const c10::Storage& storage, bool for_good) override;
  void ReleaseMemory() override;
  void NoteUnseenCode(const std::string& what) override;
  void BecomeWorker() override { tracer_->Pause(); }
  void ReportException(ProgramError error) override;
  void EndTest(bool failed) override;
  void LookIntoFailures() override;
  bool Finish() override { return tracer_->Finish(); }

 private:
  // What the log or the tracer has been shown since it was last empty.
  struct Stretch {
    uint64_t first_op = 0;
    bool has_graph = false;  // A backward pass may be yet to come.
    bool has_backward = false;
    bool after_backward = false;  // And no forward pass has begun since.
    bool has_update = false;      // Of a parameter, by no optimizer.
    bool scales_loss = false;
    bool was_in_module = false;
    // The weights and buffers that its ops wrote.
    std::vector<StorageId> written;
  };
  // From BeforeUpdate() to AfterUpdate().
  struct OpenUpdate {
    OpContext context;
    std::vector<bool> changes;  // For each parameter.
    bool traced_alone = false;
  };

  int64_t BudgetOn(c10::Device device) override;
  Role RoleOf(const c10::Storage& storage, const Extent& extent) override {
    return tracer_->RoleOf(storage, extent);
  }
  void NoteFilledOutside(c10::Device gpu) override {
    tracer_->FollowLaunches(gpu);
  }
  bool MustNotHold(const c10::Storage& storage) override {
    return tracer_->MustNotHold(storage);
  }

  // Runs `action` under the lock, with its ops unseen, unless the tracer has
  // ended. It swallows what that throws.
  void Guarded(absl::FunctionRef<void()> action) ABSL_LOCKS_EXCLUDED(mutex_);
  // The same, for an action that runs no op.
  template <typename Action>
  void Locked(ThreadState& thread, const Action& action)
      ABSL_LOCKS_EXCLUDED(mutex_) {
    // A finaliser that nanhound set off, or a custom op in a rerun.
    if (thread.in_watcher || thread.in_tracer) return;
    const Lock lock(mutex_);
    if (tracer_->ended()) return;
    thread.in_watcher = true;
    const absl::Cleanup leave = [&] { thread.in_watcher = false; };
    const RunningOp unseen(&thread, kUnloggedOp);
    try {
      action();
    } catch (const std::exception& error) {
      tracer_->Fault(Gap::kFaultInTracer, error.what());
      ClearLog();
    }
  }

  // In watcher_ops.cc.
  bool Logs(const OpContext& context,
            const ThreadState& thread = ThisThread()) const;
  void Prepare(TracedCall& call) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Follow(const TracedCall& call) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool IsLong() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool BeginsStretch(const TracedCall& call)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool WritesParameter(const TracedCall& call)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void BeforeWrites(const TracedCall& call)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool IsBoundToAssert(TracedCall& call) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // In watcher_reads.cc.
  void OnRead(const OpContext& context, const at::Tensor& tensor)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void CheckExamined(const TracedCall& call) ABSL_LOCKS_EXCLUDED(mutex_);
  void QueueExamined(const OpContext& context,
                     absl::Span<const at::Tensor> tensors)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void JudgeIfNoUpdateWill() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // In watcher_updates.cc.
  void JudgeWeights() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool NeedsTracing(const Update& update, double largest_gradient)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void NameByStorage(FailedCheck& check);
  void NoteNonFiniteWeights(absl::Span<const at::Tensor> parameters)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void QueueChanging(StepChecks& checks,
                     absl::Span<const at::Tensor> parameters)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // In watcher.cc.
  void Queue(StepChecks& checks, const OpContext& context,
             absl::Span<const at::Tensor> tensors, Role role,
             uint32_t entry = kNone, LossValue loss = nullptr);
  // Whether it has queued a scan.
  bool CheckAndRead(const OpContext& context, const at::Tensor& tensor,
                    Role role, const at::Tensor& replaced,
                    const LossValue& loss);
  StepChecks::Verdict Wait(StepChecks& checks);
  // Waits for the checks, and looks into those that failed. It may start
  // tracing. Returns the largest gradient.
  double Judge(Update* update = nullptr, bool must_catch_up = false)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void CatchUp(const std::vector<FailedCheck>& failed)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void CatchUpAndTrace() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void CheckWrittenWeights() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ClearLog() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void StartTracing(Tracer::Stretch stretch)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Also if it is logging already: the log is then emptied.
  void StartLogging() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const pb::Options options_;
  const std::unique_ptr<Tracer> tracer_;
  // These are written under the lock.
  std::atomic<bool> tracing_ = false;
  std::atomic<bool> updating_ = false;
  // The next op may be the first of a new stretch.
  std::atomic<bool> stretch_may_end_ = false;
  std::atomic<bool> ends_in_module_ = false;  // Even one inside a module.

  GilAwareMutex mutex_;
  Scanners scanners_ ABSL_GUARDED_BY(mutex_);
  StepLog log_ ABSL_GUARDED_BY(mutex_);
  StepChecks checks_ ABSL_GUARDED_BY(mutex_);
  StepChecks weight_checks_ ABSL_GUARDED_BY(mutex_);
  EarlyCheck early_check_ ABSL_GUARDED_BY(mutex_);
  // From ExpectUpdate(), if that has left the gradients to the early check.
  std::optional<StepChecks::Verdict> early_verdict_ ABSL_GUARDED_BY(mutex_);
  FailurePolicy policy_ ABSL_GUARDED_BY(mutex_);
  Stretch stretch_ ABSL_GUARDED_BY(mutex_);
  std::optional<OpenUpdate> update_ ABSL_GUARDED_BY(mutex_);
  // The tracer's damage_count when the weights were last known to be good.
  uint64_t damage_before_update_ ABSL_GUARDED_BY(mutex_) = 0;
  // The thread whose compiled graph was logged last, until it has its results.
  const ThreadState* graph_thread_ ABSL_GUARDED_BY(mutex_) = nullptr;
  // It is dear to keep some graph's inputs. A step with that is better logged
  // than traced, since a rerun can open it.
  bool has_dear_graph_ ABSL_GUARDED_BY(mutex_) = false;
  bool has_trained_ ABSL_GUARDED_BY(mutex_) = false;
  bool weights_unjudged_ ABSL_GUARDED_BY(mutex_) = false;
  // If not empty, no log can be rerun, and none is kept.
  std::string unseen_code_ ABSL_GUARDED_BY(mutex_);
  uint64_t foreign_launches_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_WATCH_WATCHER_H_
