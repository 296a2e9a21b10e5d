#include "tracer/watch/failure_policy.h"

#include <algorithm>
#include <utility>

#include "absl/hash/hash.h"

namespace nanhound {
namespace {

constexpr double kRerunsPerStep = 1.0 / 50;
// More than GradScaler must skip in a row for that to be damage.
constexpr int kMostStepsToFollow = 4;

uint64_t KeyOf(const FailedCheck& check) {
  const Census& census = check.census;
  const bool by_line = check.role.type == pb::Damage::ESCAPE;
  return absl::HashOf(static_cast<int>(check.role.type),
                      by_line ? check.context.own.stack : check.role.name,
                      census.nan > 0, census.pos_inf > 0, census.neg_inf > 0);
}

}  // namespace

bool IsSurelyDamage(const FailedCheck& check) {
  return check.role.type == pb::Damage::LOSS ||
         (check.role.type == pb::Damage::PARAMETER && check.role.gradient);
}

void FailurePolicy::NoteHarmless(const FailedCheck& check) {
  if (check.role.type != pb::Damage::NONE && !IsSurelyDamage(check)) {
    harmless_.insert(KeyOf(check));
  }
}

bool FailurePolicy::IsHarmless(const FailedCheck& check) const {
  return !check.role.gradient && harmless_.contains(KeyOf(check));
}

void FailurePolicy::NoteFailure(bool bad_step) {
  failed_ = true;
  bad_step_ |= bad_step;
}

void FailurePolicy::NoteWeights(bool spoilt) {
  weights_spoilt_ |= spoilt;
  step_spoilt_weights_ = spoilt || step_spoilt_weights_.value_or(false);
}

bool FailurePolicy::TakeRerun(bool is_first_damage) {
  if (reruns_left_ < 1 && !is_first_damage) return false;
  reruns_left_ = std::max(reruns_left_ - 1, 0.0);
  steps_to_follow_ = kMostStepsToFollow;
  return true;
}

void FailurePolicy::NoteSampledStep() { steps_to_follow_ = kMostStepsToFollow; }

bool FailurePolicy::EndStep() {
  reruns_left_ = std::min(reruns_left_ + kRerunsPerStep, kMostRerunsInARow);
  bad_step_ = false;
  weights_spoilt_ = std::exchange(step_spoilt_weights_, std::nullopt)
                        .value_or(weights_spoilt_);
  const bool follows =
      std::exchange(failed_, false) && !weights_spoilt_ && steps_to_follow_ > 0;
  steps_to_follow_ = follows ? steps_to_follow_ - 1 : 0;
  return follows;
}

}  // namespace nanhound
