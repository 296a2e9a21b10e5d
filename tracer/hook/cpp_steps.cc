#include "tracer/hook/cpp_steps.h"

#include <c10/core/GradMode.h>

#include "tracer/site/thread_state.h"

namespace nanhound {

namespace {

thread_local bool has_gradients = false;
thread_local bool updated = false;

}  // namespace

void EndNativeStep(Session& session) {
  session.EndStep();
  has_gradients = updated = false;
}

void FollowNativeLoop(Session& session, Arguments arguments,
                      OpContext* context) {
  const OpInfo& op = context->own.op->info;
  const at::Tensor self = !arguments.empty() && arguments[0].isTensor()
                              ? arguments[0].toTensor()
                              : at::Tensor();
  const bool differentiable = self.defined() && self.requires_grad();

  if (!c10::GradMode::is_enabled()) {
    if (has_gradients) context->phase = pb::OPTIMIZER;
    updated |= has_gradients && differentiable && op.may_write();
    return;
  }
  if (updated) EndNativeStep(session);
  // backward() starts by making the gradient of the loss.
  if (op.Has(OpFact::kSeedsBackward) && differentiable && self.numel() == 1) {
    has_gradients = true;
    NoteBackwardCall();
    session.Check(CaptureContext(nullptr), self, {pb::Damage::LOSS}, {});
  }
}

}  // namespace nanhound
