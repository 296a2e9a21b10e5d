// The training loop: checks, updates and steps. See api_support.h.
#include "tracer/api/api_support.h"
#include "tracer/hook/cpp_steps.h"
#include "tracer/site/site_table.h"
#include "tracer/site/thread_state.h"

namespace nanhound {
namespace loop_api {

bool Announce(Update update) {
  const std::shared_ptr<Session> session = ActiveSession();
  if (!session) return false;
  update.context = CaptureContext(nullptr);
  session->ExpectUpdate(update);
  return session->BeforeUpdate(update);
}

// Returns the one that was current.
Activity SetActivity(Activity activity) {
  if (activity == Activity::kSeedingBackward) NoteBackwardCall();
  return std::exchange(ThisThread().activity, activity);
}

void Check(const at::Tensor& tensor, pb::Damage::Type damage, const char* name,
           const at::Tensor& replaced) {
  WithSession([&](Session& session) {
    session.Check(CaptureContext(nullptr), tensor,
                  {damage, SiteTable::Get().InternName(name)}, replaced);
  });
}

// For what a backward pass starts from. Anything larger than one float comes
// with a gradient, as in a pipeline stage, and is no loss.
void CheckIfLoss(const at::Tensor& tensor) {
  if (tensor.numel() != 1 ||
      !(tensor.is_floating_point() || tensor.is_complex()))
    return;
  WithSession([&](Session& session) {
    session.Check(CaptureContext(nullptr), tensor, {pb::Damage::LOSS}, {});
  });
}

void Watch(const at::Tensor& tensor, pb::Damage::Type damage,
           const char* name) {
  WithSession([&](Session& session) {
    session.SetRole(tensor, {damage, SiteTable::Get().InternName(name)});
  });
}

// See Update. Returns whether it is to be skipped.
bool BeforeUpdate(Tensors parameters, Tensors gradients, Tensors others,
                  Update::Guard guard, bool first, uint64_t optimizer, bool odd,
                  double rate, const at::Tensor& rate_tensor,
                  const at::Tensor& gradient_scale, bool uses_gradients) {
  return Announce({parameters, gradients, others, guard, first, odd, optimizer,
                   rate, rate_tensor, gradient_scale, uses_gradients});
}

void NoteNormBeforeClipping(const at::Tensor& norm) {
  WithSession([&](Session& session) { session.NoteNormBeforeClipping(norm); });
}

void NoteSecondMoments(Tensors parameters, Tensors moments, double correction) {
  WithSession([&](Session& session) {
    session.NoteSecondMoments({parameters, moments, correction});
  });
}

void AfterUpdate(Tensors parameters) {
  WithSession([&](Session& session) { session.AfterUpdate(parameters); });
}

void NoteSkippedUpdate() {
  WithTracer([](Tracer& tracer) { tracer.NoteSkippedUpdate(); });
}

// Returns 1 if nothing more is wanted of the program, plus 2 if the next step
// is sampled.
int EndStep() {
  const std::shared_ptr<Session> session = ActiveSession();
  if (!session) return 0;
  session->EndStep();
  return (session->IsDone() ? 1 : 0) | (session->IsStepSampled() ? 2 : 0);
}

void NoteLoss(double loss) {
  WithTracer([&](Tracer& tracer) { tracer.NoteLoss(loss); });
}

// `steps` is negative if it is not known.
void NoteResume(int64_t steps) {
  WithTracer([&](Tracer& tracer) {
    tracer.NoteResume(steps < 0 ? std::nullopt : std::optional(steps));
  });
}

// See Tracer::NoteBatch. A row is -1 for a tensor that has all the samples.
void NoteBatch(Tensors tensors, Integers rows, Integers indices) {
  WithTracer([&](Tracer& tracer) {
    tracer.NoteBatch(tensors, rows, {indices.begin(), indices.end()});
  });
}

constinit PythonMethod methods[] = {
    NeverWaits<SetActivity>("set_activity"),
    MayWait<Check>("check"),
    MayWait<CheckIfLoss>("check_if_loss"),
    NeverWaits<Watch>("watch"),
    MayWait<BeforeUpdate>("before_update"),
    MayWait<NoteNormBeforeClipping>("note_norm_before_clipping"),
    MayWait<NoteSecondMoments>("note_second_moments"),
    MayWait<AfterUpdate>("after_update"),
    MayWait<NoteSkippedUpdate>("note_skipped_update"),
    MayWait<EndStep>("end_step"),
    MayWait<NoteLoss>("note_loss"),
    MayWait<NoteResume>("note_resume"),
    MayWait<NoteBatch>("note_batch"),
    NeverWaits<NoteAutocastBlock>("note_autocast_block"),
};

}  // namespace loop_api

absl::Span<PythonMethod> LoopMethods() { return loop_api::methods; }

NANHOUND_API int nanhound_before_step(void* const* parameters, int64_t count) {
  const BorrowedTensors weights(parameters, count);
  std::vector<at::Tensor> gradients;
  for (const at::Tensor& weight : weights.all())
    gradients.push_back(weight.grad());
  Update update{weights.all(), gradients};
  if (count > 0) update.optimizer = reinterpret_cast<uintptr_t>(parameters[0]);
  const bool skip = loop_api::Announce(std::move(update));
  if (skip) loop_api::NoteSkippedUpdate();
  return skip ? 1 : 0;
}

NANHOUND_API void nanhound_after_step(void* const* parameters, int64_t count) {
  WithSession([&](Session& session) {
    session.AfterUpdate(BorrowedTensors(parameters, count).all());
    EndNativeStep(session);
  });
}

}  // namespace nanhound
