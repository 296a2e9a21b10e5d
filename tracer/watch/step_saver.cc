#include "tracer/watch/step_saver.h"

#include <exception>
#include <limits>
#include <utility>

#include "absl/algorithm/container.h"
#include "tracer/provenance/bad_elements.h"
#include "tracer/tape/tensor_facts.h"
#include "tracer/watch/own_ops.h"

namespace nanhound {

StepSaver::StepSaver(const pb::Options& options, std::unique_ptr<Tracer> tracer)
    : first_step_(static_cast<int64_t>(options.save_step())),
      tracer_(std::move(tracer)),
      logging_(first_step_ == 0) {}

void StepSaver::IfLogging(absl::FunctionRef<void(StepCapture&)> action) {
  const ThreadState& thread = ThisThread();
  if (!logging_ || thread.in_watcher || thread.in_tracer) return;
  const Lock lock(mutex_);
  const OwnOps own;
  if (!capture_) capture_.emplace(tracer_.get(), /*share_of_memory=*/1);
  if (!unseen_code_.empty()) capture_->NoteUnseenCode(unseen_code_);
  try {
    action(*capture_);
  } catch (const std::exception& error) {
    if (capture_) capture_->GiveUp(error.what());
  }
}

void StepSaver::Begin(TracedCall& call) {
  IfLogging([&](StepCapture& capture) { capture.Begin(call); });
}

void StepSaver::End(TracedCall& call, Arguments results) {
  IfLogging([&](StepCapture& capture) { capture.End(call, results); });
}

void StepSaver::NoteAllocation(const OpContext& context, Arguments results) {
  IfLogging(
      [&](StepCapture& capture) { capture.NoteAllocation(context, results); });
}

void StepSaver::Check(const OpContext& context, const at::Tensor& tensor,
                      Role role, const at::Tensor& /*replaced*/) {
  IfLogging(
      [&](StepCapture& capture) { capture.Check(context, tensor, role); });
}

void StepSaver::NoteKernelError(const at::Tensor& result,
                                const std::string& kernel, double error) {
  IfLogging([&](StepCapture& capture) {
    capture.NoteKernelError(result, kernel, error);
  });
}

bool StepSaver::BeforeUpdate(Update& update) {
  IfLogging([&](StepCapture& capture) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    capture.AddGradients(update);
    // A fused optimizer is called all the same, and skips by itself.
    skipped_ |= update.guard == Update::Guard::kSkipped ||
                (update.guard == Update::Guard::kScaler &&
                 absl::c_any_of(update.gradients, [](const at::Tensor& tensor) {
                   return IsPlain(tensor) && !IsFinite(tensor);
                 }));
  });
  return false;
}

void StepSaver::EndStep() {
  IfLogging([&](StepCapture& capture) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!std::exchange(skipped_, false)) Save(capture);
    capture_.reset();
  });
  tracer_->EndStep();
  logging_ = !done_ && tracer_->step() >= first_step_;
}

void StepSaver::Save(StepCapture& capture) {
  done_ = true;
  Draft draft = capture.Encode(std::numeric_limits<int64_t>::max());
  pb::Finding& finding = draft.finding;
  finding.set_severity(pb::WARNING);
  finding.set_kind(pb::KIND_SAVED_STEP);
  finding.set_step(tracer_->step());
  tracer_->Save(std::move(draft), /*site=*/0);
}

void StepSaver::LetGo(const c10::Storage& storage, bool /*for_good*/) {
  IfLogging([&](StepCapture& capture) { capture.LetGo(storage); });
}

void StepSaver::NoteUnseenCode(const std::string& what) {
  const Lock lock(mutex_);
  unseen_code_ = what;
}

void StepSaver::ReportException(ProgramError error) {
  if (!done_.exchange(true)) tracer_->ReportException(std::move(error));
  logging_ = false;
}

bool StepSaver::Finish() {
  IfLogging([&](StepCapture& capture) {
    if (tracer_->step() == 0 && capture.has_begun()) Save(capture);
  });
  return tracer_->Finish();
}

}  // namespace nanhound
