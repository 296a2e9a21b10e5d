// The methods of Tracer around an optimizer's step.
#include <algorithm>
#include <limits>
#include <utility>

#include "tracer/site/thread_state.h"
#include "tracer/tape/scan_item.h"
#include "tracer/tape/tensor_facts.h"
#include "tracer/tracer.h"

namespace nanhound {
namespace {

// No element is larger. Infinite unless a scan has shown that all are finite.
double BoundOf(const Value* value) {
  constexpr double kUnbounded = std::numeric_limits<double>::infinity();
  if (value == nullptr || value->dirty()) return kUnbounded;
  if (value->measured) return value->census.max_abs;
  const Shared<Op> producer = value->producer.lock();
  return producer && OnlySpreads(*producer)
             ? BoundOf(producer->inputs.front().value.get())
             : kUnbounded;
}

}  // namespace

void Tracer::BeforeRead() {
  // GradScaler waits for the device, which then idles until the host has caught
  // up. So the verdicts are settled during that wait, not after it.
  if (!scaler_will_wait_ || ThisThread().activity != Activity::kOptimizer)
    return;
  scaler_will_wait_ = false;
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { window_.Drain(); });
}

bool Tracer::BeforeUpdate(Update& update) {
  if (IsPaused()) return false;
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    update_needs_no_copies_ = scaler_will_wait_ = false;
    if (update.guard == Update::Guard::kSkipped) return;
    update_may_hide_writes_ = update.guard == Update::Guard::kUnknown;
    if (update.guard != Update::Guard::kScaler) {
      CheckGradients(update);
      if (options_.keep_going()) return;
      window_.Drain();
    }
    ReadVerdicts(update);
  });
  return false;
}

void Tracer::CheckGradients(const Update& update) {
  const Shared<Op> check = NewOp(update.context);
  const bool unguarded = update.guard == Update::Guard::kNone;
  check->check = {unguarded ? pb::Damage::PARAMETER : pb::Damage::NONE, 0,
                  /*gradient=*/true};
  for (size_t i = 0; i < update.gradients.size(); ++i) {
    WithValuesOf(update.gradients[i], [&](const at::Tensor& gradient) {
      mutex_.AssumeHeld();
      recorder_.RecordGradient(*check, gradient, update.parameters[i]);
    });
  }
  scans_.FlushAll();
  AppendCheck(check);
}

void Tracer::ReadVerdicts(Update& update) {
  const bool wants_norms = update.gradient_norms.empty();
  double largest = 0;
  for (const at::Tensor& gradient : update.gradients) {
    const Value* value = WithValuesOf(gradient, [&](const at::Tensor& values) {
      mutex_.AssumeHeld();
      return recorder_.VerdictOn(values);
    });
    largest = std::max(largest, BoundOf(value));
    if (!wants_norms) continue;
    update.gradient_norms.push_back(value && value->measured &&
                                            value->has_squares
                                        ? std::optional(NormOf(value->census))
                                        : std::nullopt);
  }
  // A birth that is still followed may need the weights for its slice.
  if (!update.uses_gradients || options_.keep_going() || damage_.HoldsSome() ||
      CouldMakeFault(update, largest)) {
    return;
  }
  // Only a copy can tell a weight's own infinities from new ones.
  for (const at::Tensor& parameter : update.parameters) {
    const Value* value = recorder_.VerdictOn(parameter);
    if (value == nullptr || value->dirty()) return;
  }
  update_needs_no_copies_ = true;
}

void Tracer::AfterUpdate(absl::Span<const at::Tensor> parameters) {
  if (IsPaused()) return;
  const OpContext context = CaptureContext(nullptr);
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    // Fused optimizers from outside torch write through raw pointers.
    if (!std::exchange(update_may_hide_writes_, false)) return;
    if (options_.keep_going()) window_.Drain();
    if (!damage_.gradients_spoilt()) return;
    Shared<Op> check = NewOp(context);
    check->rewritten = true;
    for (const at::Tensor& parameter : parameters)
      recorder_.RecordRewritten(*check, parameter);
    AppendCheck(std::move(check));
    window_.Drain();
  });
}

}  // namespace nanhound
