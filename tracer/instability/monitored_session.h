// A run may go wrong with every value finite, and that is found in the same way
// under `run` and `watch`. So this wraps the session of either, passes all on
// to it, and shows an InstabilityFinder what that needs.
#ifndef NANHOUND_TRACER_INSTABILITY_MONITORED_SESSION_H_
#define NANHOUND_TRACER_INSTABILITY_MONITORED_SESSION_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "proto/options.pb.h"
#include "tracer/base/locks.h"
#include "tracer/instability/instability_finder.h"
#include "tracer/session.h"
#include "tracer/watch/step_capture.h"

namespace nanhound {

// session.h has the contracts. Its lock is taken before the tracer's, and is
// never held with a Watcher's.
class MonitoredSession final : public Session {
 public:
  MonitoredSession(const pb::Options& options, std::shared_ptr<Session> inner);

  Tracer& tracer() override { return tracer_; }
  void Begin(TracedCall& call) override;
  void End(TracedCall& call, Arguments results) override;
  void Fail(TracedCall& call, const std::string& message) override {
    inner_->Fail(call, message);
  }
  bool ReleaseForRetry(TracedCall& call) override;
  void NoteAllocation(const OpContext& context, Arguments results) override;
  GraphMode BeginGraph(TracedCall& call, InputsToKeep kept) override;
  void EndGraph(absl::Span<const at::Tensor> results) override {
    inner_->EndGraph(results);
  }
  void NoteCapture() override { inner_->NoteCapture(); }
  void NoteReplay() override { GiveUpOnSavingSteps("CUDA graphs"); }
  void TraceFromHere() override { inner_->TraceFromHere(); }
  void Check(const OpContext& context, const at::Tensor& tensor, Role role,
             const at::Tensor& replaced) override;
  void SetRole(const at::Tensor& tensor, Role role) override {
    inner_->SetRole(tensor, role);
  }
  void ExpectUpdate(const Update& update) override {
    inner_->ExpectUpdate(update);
  }
  bool BeforeUpdate(Update& update) override;
  bool IgnoresUpdate() const override { return inner_->IgnoresUpdate(); }
  void AfterUpdate(absl::Span<const at::Tensor> parameters) override;
  void EndStep() override;
  bool IsStepSampled() const override { return sampled_; }
  void NoteModuleOutput(uint32_t module, const at::Tensor& output) override;
  void NoteNormBeforeClipping(const at::Tensor& norm) override;
  void NoteSecondMoments(const SecondMoments& moments) override;
  void LetGo(const c10::Storage& storage, bool for_good) override;
  void ReleaseMemory() override { inner_->ReleaseMemory(); }
  void NoteUnseenCode(const std::string& what) override;
  void BecomeWorker() override;
  void ReportException(ProgramError error) override {
    inner_->ReportException(std::move(error));
  }
  void EndTest(bool failed) override;
  void LookIntoFailures() override;
  bool Finish() override { return inner_->Finish(); }

 private:
  // Runs `action` under the lock, with its ops unseen, unless tracing is
  // paused. It swallows what that throws.
  void Guarded(absl::FunctionRef<void()> action) ABSL_LOCKS_EXCLUDED(mutex_);
  template <typename Action>
  void IfCapturing(const Action& action) ABSL_LOCKS_EXCLUDED(mutex_) {
    if (!capturing_) [[likely]]
      return;
    Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      if (capture_) action(*capture_);
    });
  }
  void MeasureOp(const TracedCall& call, Arguments results)
      ABSL_LOCKS_EXCLUDED(mutex_);
  void GiveUpOnSavingSteps(const std::string& unseen_code)
      ABSL_LOCKS_EXCLUDED(mutex_);
  void EndCapture(Draft step) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::shared_ptr<Session> inner_;
  Tracer& tracer_;
  const int64_t most_step_bytes_;
  std::atomic<int64_t> steps_ = 0;
  // These spare most ops the lock, under which they are written.
  std::atomic<bool> off_ = false;
  std::atomic<bool> sampled_ = false;
  std::atomic<bool> capturing_ = false;

  GilAwareMutex mutex_;
  InstabilityFinder finder_ ABSL_GUARDED_BY(mutex_);
  std::optional<StepCapture> capture_ ABSL_GUARDED_BY(mutex_);
  std::string unseen_code_ ABSL_GUARDED_BY(mutex_);
  // The next loss is one that has been noted, times GradScaler's scale.
  bool loss_was_scaled_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_INSTABILITY_MONITORED_SESSION_H_
