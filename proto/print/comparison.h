// The public text and JSON of `nanhound compare`.
#ifndef NANHOUND_PROTO_PRINT_COMPARISON_H_
#define NANHOUND_PROTO_PRINT_COMPARISON_H_

#include <string>
#include <vector>

#include "proto/print/json.h"
#include "proto/replay.pb.h"

namespace nanhound {

// `paths` are those of the saved step.
std::string ComparisonText(const pb::Comparison& comparison,
                           const std::vector<std::string>& paths);
Json ComparisonJson(const pb::Comparison& comparison);

// What is left of the error with the fix, for a step that disagrees.
std::string FixSentence(const pb::Comparison& comparison);

}  // namespace nanhound

#endif  // NANHOUND_PROTO_PRINT_COMPARISON_H_
