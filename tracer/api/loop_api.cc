// The training loop: checks, batches and steps. See api_support.h.
#include "tracer/api/api_support.h"
#include "tracer/site/site_table.h"
#include "tracer/site/thread_state.h"

namespace nanhound {
namespace loop_api {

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
void NoteBatch(Tensors tensors, Integers rows, Integers indices,
               bool in_order) {
  WithTracer([&](Tracer& tracer) {
    tracer.NoteBatch(tensors, rows,
                     {{indices.begin(), indices.end()}, in_order});
  });
}

constinit PythonMethod methods[] = {
    NeverWaits<SetActivity>("set_activity"),
    MayWait<Check>("check"),
    MayWait<CheckIfLoss>("check_if_loss"),
    NeverWaits<Watch>("watch"),
    MayWait<EndStep>("end_step"),
    MayWait<NoteLoss>("note_loss"),
    MayWait<NoteResume>("note_resume"),
    MayWait<NoteBatch>("note_batch"),
    NeverWaits<NoteAutocastBlock>("note_autocast_block"),
};

}  // namespace loop_api

absl::Span<PythonMethod> LoopMethods() { return loop_api::methods; }

}  // namespace nanhound
