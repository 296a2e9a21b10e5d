#ifndef NANHOUND_TOOLS_CLI_REPORT_VALUE_SECTIONS_H_
#define NANHOUND_TOOLS_CLI_REPORT_VALUE_SECTIONS_H_

// How a non-finite value was born, and where it went.

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "proto/run/run.h"
#include "proto/trace.pb.h"

namespace nanhound {

// One bad element's arithmetic, and where that element is.
std::vector<std::string> ValueLines(const pb::Finding& finding);

struct PathStep {
  std::string value;  // "+inf", "NaN", "int"; "..." stands for ops left out.
  std::string where;  // A module, a line, or what was damaged.
  std::string what;   // "mul (inf * 0)".
  const pb::Site* site = nullptr;  // Into the finding, if this is an op.
};

// From the origin to the damage.
std::vector<PathStep> PathSteps(const pb::Finding& finding);

// By sampled step, the largest magnitude that the origin's site wrote. It is
// finite and above 0.
std::map<int64_t, double> OriginHistory(const RunFinding& found);

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_REPORT_VALUE_SECTIONS_H_
