// The public text and JSON of `nanhound compare`.
#ifndef NANHOUND_PROTO_PRINT_COMPARISON_H_
#define NANHOUND_PROTO_PRINT_COMPARISON_H_

#include <string>
#include <vector>

#include "proto/print/json.h"
#include "proto/replay.pb.h"

namespace nanhound {

// "step 3 agrees with fp32. The gradients are off by ...".
std::string VerdictSentence(const pb::Comparison& comparison);

// `finding_words` name the saved step: see FindingWords().
std::string ComparisonText(const pb::Comparison& comparison,
                           const std::string& finding_words);
Json ComparisonJson(const pb::Comparison& comparison);

// What is left of the error with the fix, for a step that disagrees.
std::string FixSentence(const pb::Comparison& comparison);

}  // namespace nanhound

#endif  // NANHOUND_PROTO_PRINT_COMPARISON_H_
