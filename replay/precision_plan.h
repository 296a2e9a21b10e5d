// Says in which precision each op of a slice is to run.
#ifndef NANHOUND_REPLAY_PRECISION_PLAN_H_
#define NANHOUND_REPLAY_PRECISION_PLAN_H_

#include <string>
#include <string_view>
#include <vector>

namespace nanhound::replay {

// A precision that `replay --dtype` can add.
struct WhatIf {
  const char* name;
  const char* dtype;
};

inline constexpr WhatIf kWhatIfs[] = {{"fp8_e4m3fn", "float8_e4m3fn"},
                                      {"fp8_e5m2", "float8_e5m2"},
                                      {"fp16", "float16"},
                                      {"bf16", "bfloat16"},
                                      {"fp64", "float64"}};

// Null if there is none of that name.
inline const WhatIf* FindWhatIf(std::string_view name) {
  for (const WhatIf& what_if : kWhatIfs) {
    if (what_if.name == name) return &what_if;
  }
  return nullptr;
}

// The precision in which to run a slice. By default it is the recorded one.
struct PrecisionPlan {
  // The ops to run through Promoter, by index; those past its end are not. Ops
  // that were promoted in the recording, or that update a shadow, always are.
  std::vector<bool> promoted;
  // Empty, or a name of kWhatIfs. Its dtype replaces the slice's low-precision
  // dtypes, or float32 if there are none. "fp64" replaces both.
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
