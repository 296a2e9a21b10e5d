#include "tracer/damage/grad_scaler.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "tracer/damage/damage_record.h"
#include "tracer/provenance/birth_ops.h"
#include "tracer/tape/restore.h"

namespace nanhound {
namespace {

constexpr int kSkipsThatAreDamage = 3;
// If an overflow outlasts a scale this low, the scale is not its cause.
constexpr double kHopelessScale = 1e-3;

bool IsHopeless(const Op& update) {
  const absl::StatusOr<at::Tensor> scale = Restore(update.inputs.front());
  return scale.ok() && scale->item<double>() < kHopelessScale;
}

}  // namespace

void SkippedSteps::OnUnscale(const Op& op) {
  // The op only checks the gradients, so the chain ends at its inputs.
  for (const Operand& input : op.inputs) {
    const Chain chain = WorstOf(input);
    if (Worse(chain_, chain) == chain_) continue;
    chain_ = chain;
    gradient_ = input.value;
  }
}

std::optional<FindingRequest> SkippedSteps::OnUpdate(const Op& op) {
  const Chain chain = std::exchange(chain_, nullptr);
  const Shared<Value> gradient = std::move(gradient_);
  if (!chain) {
    in_a_row_ = 0;
    return std::nullopt;
  }
  Birth& birth = *chain->birth;
  std::optional<BirthKind> diagnosis;
  if (birth.scaled && in_a_row_ < kSkipsThatAreDamage) {
    diagnosis = KindOf(birth);
    if (!diagnosis->fails_when_wide && !IsHopeless(op)) {
      if (probes_++ == 0) first_probe_ = birth.context.step;
      last_probe_ = birth.context.step;
      in_a_row_ = 0;
      return std::nullopt;
    }
  }
  birth.damaging = true;
  if (++in_a_row_ < kSkipsThatAreDamage) return std::nullopt;
  FindingRequest found{
      .chain = chain,
      .diagnosis = std::move(diagnosis),
      .damage = DamageAt(op.context, {pb::Damage::SKIPPED_STEPS}, *gradient),
      .end = {.damaged = gradient}};
  found.damage.set_skipped_steps(in_a_row_);
  return found;
}

std::string SkippedSteps::DescribeProbes() const {
  if (probes_ == 0) return "";
  return probes_ == 1
             ? absl::StrCat("GradScaler's overflow in step ", first_probe_)
             : absl::StrCat("GradScaler's overflows in steps ", first_probe_,
                            "-", last_probe_);
}

}  // namespace nanhound
