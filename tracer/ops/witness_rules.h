#ifndef NANHOUND_TRACER_OPS_WITNESS_RULES_H_
#define NANHOUND_TRACER_OPS_WITNESS_RULES_H_

#include <cstdint>
#include <string>
#include <vector>

#include "tracer/ops/op_info.h"

namespace nanhound {

// Which of an op's arguments it always passes on: one non-finite element there
// makes its first float output non-finite, unless that output is empty. If the
// output is clean, such an argument needs no scan. An op with no rule passes
// nothing on. The rules hold for fp16, bf16, fp32 and fp64 only.
class WitnessRule {
 public:
  explicit WitnessRule(const OpInfo& op);

  // Bit i is set if argument i is passed on in this call.
  uint32_t PassedOn(Arguments arguments) const {
    return arguments_ != 0 && (applies_ == nullptr || applies_(arguments))
               ? arguments_
               : 0;
  }

  // The stem of each op that has a rule, so that a test can try them all.
  static std::vector<std::string> Stems();

 private:
  uint32_t arguments_ = 0;
  bool (*applies_)(Arguments) = nullptr;
};

inline bool PassRulesHoldFor(c10::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16 ||
         dtype == at::kDouble;
}

}  // namespace nanhound

#endif  // NANHOUND_TRACER_OPS_WITNESS_RULES_H_
