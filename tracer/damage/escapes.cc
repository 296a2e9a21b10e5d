#include "tracer/damage/escapes.h"

#include <algorithm>
#include <utility>

#include "tracer/damage/damage_record.h"

namespace nanhound {
namespace {

// A check raises as soon as it has read a number. One that has tested a tensor
// may print it first, which takes many ops.
constexpr int kOpsAfterNumber = 4;
constexpr int kOpsAfterTest = 100;
// More than for gradients, since a loop may evaluate without no_grad().
constexpr int kLostLossesThatAreDamage = 10;

// Such as the precision of a class that was never predicted.
bool IsEmptyMetric(const Birth& birth) {
  const OpContext& context = birth.context;
  return !birth.infinite() && context.phase == pb::FORWARD &&
         context.own.module == 0 && !context.in_graph &&
         context.own.op->info.Has(OpFact::kAverages);
}

}  // namespace

std::optional<FindingRequest> Escapes::Follow(const Op& op) {
  if (op.kind() != nullptr) {
    if (ops_left_ > 0 && --ops_left_ == 0) read_ = {};
    if (op.context.phase == pb::BACKWARD) lost_losses_ = 0;
    return std::nullopt;
  }
  if (op.check.type != pb::Damage::ESCAPE || op.inputs.empty() ||
      !op.inputs[0].value)
    return std::nullopt;
  return OnRead(op, op.inputs[0]);
}

std::optional<FindingRequest> Escapes::OnRead(const Op& check,
                                              const Operand& input) {
  const Value& value = *input.value;
  const bool is_direct = value.chains() != nullptr;
  if (!is_direct && !value.comparison) return std::nullopt;
  ValueOnChain read =
      is_direct ? ValueOnChain{WorstOf(input), input.value} : *value.comparison;
  const Value& source = *read.value;
  if (const Taint* taint = source.chains();
      taint && IsReal(taint->chains[kNan])) {
    read.chain = taint->chains[kNan];
  }
  const Birth& birth = *read.chain->birth;
  if (!IsReal(read.chain) && birth.infinite()) return std::nullopt;
  const bool is_single = value.region.elements() == 1;
  ops_left_ = std::max(
      ops_left_, value.is_float && is_single ? kOpsAfterNumber : kOpsAfterTest);
  read_ = read;

  // Infinities among other values are mostly masks. And counting the NaNs, or
  // taking their mask, is how a program skips them.
  const bool is_bad = source.census.nan > 0 || !source.is_float ||
                      source.region.elements() == 1;
  const bool decides = is_direct || (is_single && input.dtype == at::kBool);
  const bool is_loss =
      read.chain->hop.context.in_graph && source.region.elements() == 1;
  const bool counts =
      birth.entry == ValueSource::kComputed
          ? !(IsEmptyMetric(birth) && source.is_float) || is_loss
          : is_loss;
  if (!is_bad || !decides || !counts || !IsReal(read.chain) || birth.scaled ||
      birth.in_gradients) {
    return std::nullopt;
  }
  FindingRequest found{.severity = pb::WARNING,
                       .chain = read.chain,
                       .damage = DamageAt(check.context, check.check, source),
                       .end = {.damaged = read.value}};
  if (is_loss &&
      std::exchange(last_lost_birth_, birth.serial) != birth.serial &&
      ++lost_losses_ >= kLostLossesThatAreDamage) {
    found.severity = pb::INCIDENT;
    found.damage.set_skipped_steps(lost_losses_);
  }
  return found;
}

}  // namespace nanhound
