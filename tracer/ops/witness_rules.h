// Scanning every tensor would double a step's memory traffic. But most ops are
// sure to pass a NaN or an infinity on, so a finite output is a witness that
// their inputs were finite too, and those need no scan.
#ifndef NANHOUND_TRACER_OPS_WITNESS_RULES_H_
#define NANHOUND_TRACER_OPS_WITNESS_RULES_H_

#include <cstdint>
#include <string>
#include <vector>

#include "tracer/ops/op_info.h"

namespace nanhound {

// Which of an op's arguments it passes on: one non-finite element there makes
// its first float output non-finite, unless that output is empty. For a foreach
// op, that is the output at the same position. The rules are the `passes_on`
// column of op_table.cc, and hold only where PassRulesHoldFor() both dtypes.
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
