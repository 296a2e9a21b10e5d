// The session of `compare`. It checks nothing: it logs one step, optimizer and
// all, and saves that. See pb::Options::save_step.
#ifndef NANHOUND_TRACER_WATCH_STEP_SAVER_H_
#define NANHOUND_TRACER_WATCH_STEP_SAVER_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "proto/options.pb.h"
#include "tracer/base/locks.h"
#include "tracer/session.h"
#include "tracer/tracer.h"
#include "tracer/watch/step_capture.h"

namespace nanhound {

// session.h has the contracts. Its lock is taken before the tracer's.
class StepSaver final : public Session {
 public:
  StepSaver(const pb::Options& options, std::unique_ptr<Tracer> tracer);

  Tracer& tracer() override { return *tracer_; }
  void Begin(TracedCall& call) override;
  void End(TracedCall& call, Arguments results) override;
  void Fail(TracedCall& /*call*/, const std::string& /*message*/) override {}
  bool ReleaseForRetry(TracedCall& /*call*/) override { return false; }
  void NoteAllocation(const OpContext& context, Arguments results) override;
  // The front end runs every graph op by op.
  GraphMode BeginGraph(TracedCall& /*call*/, InputsToKeep /*kept*/) override {
    return GraphMode::kLogged;
  }
  bool IsStepSaved() const override { return logging_; }
  void NoteKernelError(const at::Tensor& result, const std::string& kernel,
                       double error) override;
  void Check(const OpContext& context, const at::Tensor& tensor, Role role,
             const at::Tensor& replaced) override;
  void SetRole(const at::Tensor& tensor, Role role) override {
    tracer_->SetRole(tensor, role);
  }
  bool BeforeUpdate(Update& update) override;
  void AfterUpdate(absl::Span<const at::Tensor> /*parameters*/) override {}
  void EndStep() override;
  bool IsDone() const override { return done_; }
  void LetGo(const c10::Storage& storage, bool for_good) override;
  void ReleaseMemory() override {}
  void NoteUnseenCode(const std::string& what) override;
  void BecomeWorker() override {
    done_ = true;
    logging_ = false;
  }
  void ReportException(ProgramError error) override;
  void EndTest(bool failed) override { tracer_->EndTest(failed); }
  bool Finish() override;

 private:
  // Runs `action` under the lock, with its ops unseen, if the step is being
  // logged. It swallows what that throws.
  void IfLogging(absl::FunctionRef<void(StepCapture&)> action)
      ABSL_LOCKS_EXCLUDED(mutex_);
  void Save(StepCapture& capture);

  const int64_t first_step_;
  const std::unique_ptr<Tracer> tracer_;
  std::atomic<bool> logging_;
  std::atomic<bool> done_ = false;

  GilAwareMutex mutex_;
  std::optional<StepCapture> capture_ ABSL_GUARDED_BY(mutex_);
  bool skipped_ ABSL_GUARDED_BY(mutex_) = false;  // By GradScaler.
  std::string unseen_code_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_WATCH_STEP_SAVER_H_
