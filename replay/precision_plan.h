#ifndef NANHOUND_REPLAY_PRECISION_PLAN_H_
#define NANHOUND_REPLAY_PRECISION_PLAN_H_

#include <string>
#include <vector>

namespace nanhound::replay {

// The precision in which to run a slice. By default it is the recorded one.
struct PrecisionPlan {
  // The ops to run through Promoter, by index; those past its end are not. Ops
  // that were promoted in the recording, or that update a shadow, always are.
  std::vector<bool> promoted;
  // "fp16" or "bf16" replaces the slice's low-precision dtypes, or float32 if
  // it has none. "fp64" replaces all three.
  std::string what_if;

  // Promotes ops `first` to the last of `ops`.
  static PrecisionPlan PromotedFrom(int first, int ops) {
    PrecisionPlan plan;
    plan.promoted.resize(first, false);
    plan.promoted.resize(ops, true);
    return plan;
  }
};

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_PRECISION_PLAN_H_
