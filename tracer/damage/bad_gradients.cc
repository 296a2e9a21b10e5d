#include "tracer/damage/bad_gradients.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "tracer/damage/damage_record.h"
#include "tracer/provenance/birth_ops.h"
#include "tracer/tape/restore.h"

namespace nanhound {
namespace {

constexpr int kLostRoundsThatAreDamage = 3;
// If an overflow outlasts a scale this low, the scale is not its cause.
constexpr double kHopelessScale = 1e-3;
// The same for a scaler whose scale is not known. Halving at every second step,
// it would have come down from 2 ** 32 to 1.
constexpr int kMostProbesInARow = 64;

// GradScaler's scale, if it is too low to learn with.
std::optional<double> HopelessScale(const Op* update) {
  if (update == nullptr) return std::nullopt;
  const absl::StatusOr<at::Tensor> tensor = Restore(update->inputs.front());
  const double scale = tensor.ok() ? tensor->item<double>() : 1;
  return scale < kHopelessScale ? std::optional(scale) : std::nullopt;
}

bool HasFiniteElement(const Value& value) {
  const Census& census = value.census;
  return census.nan + census.pos_inf + census.neg_inf <
         static_cast<uint64_t>(value.region.elements());
}

}  // namespace

std::optional<FindingRequest> BadGradients::Follow(const Op& op) {
  const OpTraits* kind = op.kind();
  const bool backward = op.context.phase == pb::BACKWARD;
  const bool is_loss = kind == nullptr && op.check.type == pb::Damage::LOSS;
  const bool was_in_backward = std::exchange(in_backward_, backward);
  std::optional<FindingRequest> found;
  if (kind != nullptr && kind->updates_scale) {
    scaler_ends_rounds_ = true;
    return EndRound(&op);
  }
  if ((is_loss || (backward && !was_in_backward)) && !scaler_ends_rounds_) {
    found = EndRound(nullptr);
  }
  round_.has_loss |= is_loss;
  // Inside a backward pass, the formulas mask NaNs of their own.
  if (!backward || (kind != nullptr && kind->scrubs)) Read(op);
  return found;
}

void BadGradients::Read(const Op& op) {
  const bool unscales = op.kind() != nullptr && op.kind()->unscales;
  for (const Operand& input : op.inputs) {
    const bool is_gradient =
        input.value && input.value->is_float &&
        (input.value->from_backward || input.role.gradient ||
         (unscales && input.slot == 0));
    if (!is_gradient) continue;
    round_.has_finite |=
        input.value->from_backward && HasFiniteElement(*input.value);
    const Chain chain = WorstOf(input);
    if (!chain || !(unscales || IsReal(chain))) continue;
    chain->birth->in_gradients = true;
    round_.unscaled |= unscales;
    round_.scrubbed |= op.kind() != nullptr && op.kind()->scrubs;
    if (Worse(round_.chain, chain) == round_.chain) continue;
    round_.chain = chain;
    round_.gradient = input.value;
    round_.reader = op.context;
  }
  round_.updated |= op.check.gradient;
  for (const Operand& output : op.outputs) {
    round_.updated |= output.role.type == pb::Damage::PARAMETER;
  }
}

std::optional<FindingRequest> BadGradients::EndRound(const Op* update) {
  // The gradients are still accumulating.
  if (!round_.chain && !round_.has_finite && !round_.updated &&
      update == nullptr)
    return std::nullopt;
  const Round round = std::exchange(round_, {});
  if (!round.chain) {
    ForgetLostRounds();
    return std::exchange(warning_, std::nullopt);
  }

  Birth& birth = *round.chain->birth;
  FindingRequest found{
      .severity = pb::WARNING,
      .chain = round.chain,
      .damage = DamageAt(update ? update->context : round.reader,
                         {pb::Damage::GRADIENTS}, *round.gradient),
      .end = {.damaged = round.gradient}};
  // The rank that gave birth to a received value is the one to judge it.
  bool may_be_probe = birth.entry == ValueSource::kReceived;
  if (!may_be_probe && birth.scaled && !round.scrubbed &&
      lost_in_a_row_ < kLostRoundsThatAreDamage) {
    found.diagnosis = KindOf(birth);
    may_be_probe = !found.diagnosis->fails_when_wide;
  }
  const std::optional<double> scale = HopelessScale(update);
  if (may_be_probe && !scale &&
      (update != nullptr || ++probes_in_a_row_ <= kMostProbesInARow)) {
    CountProbe(birth.context.step);
    lost_in_a_row_ = 0;
    return std::exchange(warning_, std::nullopt);
  }

  birth.damaging = true;
  const bool skipped =
      round.unscaled || (round.has_loss && !round.updated && !round.scrubbed);
  if (!skipped && round.has_finite) {
    lost_in_a_row_ = 0;
    return std::exchange(warning_, std::nullopt).value_or(std::move(found));
  }
  if (++lost_in_a_row_ >= kLostRoundsThatAreDamage) {
    if (update != nullptr) found.damage.set_type(pb::Damage::SKIPPED_STEPS);
    found.damage.set_skipped_steps(lost_in_a_row_);
  } else if (scale && !may_be_probe) {
    found.damage.set_loss_scale(*scale);
  } else {
    if (!warning_) warning_ = std::move(found);
    return std::nullopt;
  }
  warning_.reset();
  found.severity = pb::INCIDENT;
  return found;
}

std::vector<FindingRequest> BadGradients::Flush() {
  std::vector<FindingRequest> requests;
  if (auto found = EndRound(nullptr)) requests.push_back(*std::move(found));
  if (warning_) requests.push_back(*std::exchange(warning_, std::nullopt));
  return requests;
}

std::vector<Chain> BadGradients::chains() const {
  return {round_.chain, warning_ ? warning_->chain : nullptr};
}

void BadGradients::CountProbe(int64_t step) {
  if (probes_++ == 0) first_probe_ = step;
  last_probe_ = step;
}

std::string BadGradients::DescribeProbes() const {
  if (probes_ == 0) return "";
  const char* whose = scaler_ends_rounds_ ? "GradScaler's" : "a loss scale's";
  return first_probe_ == last_probe_
             ? absl::StrCat(whose, " overflow in step ", first_probe_)
             : absl::StrCat(whose, " overflows in steps ", first_probe_, "-",
                            last_probe_);
}

}  // namespace nanhound
