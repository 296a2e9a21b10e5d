// A program that survives its NaNs never shows one to an optimizer. But it has
// to look for them, so a Watcher checks the tensors that the program looks at.
#include <vector>

#include "absl/algorithm/container.h"
#include "tracer/tape/tensor_facts.h"
#include "tracer/watch/peers.h"
#include "tracer/watch/watcher.h"

namespace nanhound {
namespace {

// For an op that `examines`: whether this call does so to its first argument.
bool Examines(const TracedCall& call) {
  const OpTraits& kind = call.kind();
  // GradScaler's steps have their own check.
  if (kind.unscales) return call.activity == Activity::kNone;
  const at::Tensor& self = call.arguments[0].toTensor();
  if (!self.is_floating_point()) return false;
  if (kind.scrubs) return true;
  if (call.context.phase != pb::FORWARD) return false;
  const c10::IValue& other = call.arguments.back();
  if (kind.casts) {
    const c10::IValue& dtype = call.arguments[1];
    return dtype.isInt() &&
           c10::isIntegralType(dtype.toScalarType(), /*includeBool=*/false);
  }
  // isfinite() compares a tensor with itself.
  return kind.info.Has(OpFact::kTestsForThem) || self.numel() == 1 ||
         (other.isTensor() && other.toTensor().is_same(self));
}

}  // namespace

void Watcher::CheckExamined(const TracedCall& call) {
  const bool has_tensors = call.arguments[0].isTensor() || call.kind().unscales;
  if (!has_tensors || updating_ || !Examines(call) || !Logs(call.context))
    return;
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    QueueExamined(call.context, TensorsOf(call.arguments.slice(0, 1)));
  });
}

void Watcher::QueueExamined(const OpContext& context,
                            absl::Span<const at::Tensor> tensors) {
  // A line that meets harmless NaNs, such as missing labels, is looked into
  // once. One that guards a loss or the gradients is looked into every time.
  const bool guards = stretch_.after_backward ||
                      context.phase == pb::BACKWARD ||
                      (tensors.size() == 1 && tensors[0].numel() == 1 &&
                       tensors[0].requires_grad());
  Queue(checks_, context, tensors,
        {guards ? pb::Damage::NONE : pb::Damage::ESCAPE});
}

void Watcher::OnRead(const OpContext& context, const at::Tensor& tensor) {
  if (tracing_)
    return tracer_->Check(context, tensor, {pb::Damage::ESCAPE}, {});
  if (updating_ || !Logs(context)) return;
  // The program is waiting for its elements anyway.
  const absl::StatusOr<Census> census = CensusOf(tensor, &scanners_);
  const bool fails = census.ok() && !census->clean();
  // A finite read is logged too. An exception may follow from a truth value,
  // and a part of an output shows which NaNs the program leaves out.
  const bool is_derived = log_.storages().Find(StorageOf(tensor)) != kNone;
  if ((fails || is_derived) && unseen_code_.empty())
    log_.AddCheck(context, tensor, {pb::Damage::ESCAPE}, {});
  if (fails) QueueExamined(context, {tensor});
  JudgeIfNoUpdateWill();
}

// A step that the program skips has no update, which is where failed checks are
// looked into otherwise. Ranks that rerun together must all wait for that.
void Watcher::JudgeIfNoUpdateWill() {
  if (tracing_ || InBackward() || !checks_.Ready()) return;
  const bool is_open =
      absl::c_any_of(checks_.failed(), [&](const FailedCheck& check) {
        mutex_.AssumeHeld();
        const pb::Damage::Type type = check.role.type;
        return (type == pb::Damage::NONE || type == pb::Damage::ESCAPE) &&
               !policy_.IsHarmless(check);
      });
  if (is_open && absl::c_none_of(checks_.failed(), IsSurelyDamage) &&
      !NeedsPeers(log_))
    Judge();
}

}  // namespace nanhound
