#ifndef NANHOUND_TOOLS_CLI_REPORT_HEADLINE_H_
#define NANHOUND_TOOLS_CLI_REPORT_HEADLINE_H_

#include <string>

#include "proto/trace.pb.h"

namespace nanhound {

// What went wrong: "the loss became NaN at step 7".
std::string DamagePhrase(const pb::Finding& finding);

// Why: "fp16 overflow in the forward pass".
std::string CausePhrase(const pb::Finding& finding);

// Both, as sentences that start in lower case.
std::string Headline(const pb::Finding& finding);

// What was damaged: "the loss", "parameter fc.weight". Empty if nothing was.
std::string DamagedThing(const pb::Damage& damage);

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_REPORT_HEADLINE_H_
