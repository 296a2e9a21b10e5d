#ifndef NANHOUND_REPLAY_ADVICE_H_
#define NANHOUND_REPLAY_ADVICE_H_

#include <string>
#include <vector>

#include "proto/options.pb.h"
#include "proto/trace.pb.h"
#include "replay/cause.h"

// What to change in the user's own program, in printable sentences.
namespace nanhound::replay {

// How to get the effect of `fix` in plain PyTorch, by line and module.
std::vector<std::string> HowToApply(const pb::Fix& fix,
                                    const pb::Finding& finding,
                                    const Diagnosis& diagnosis);

// For a fault that fp32 did not cure: the usual remedy for its pattern, marked
// as untested, if there is one.
std::vector<std::string> Remedies(const pb::Finding& finding,
                                  const Diagnosis& diagnosis);

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_ADVICE_H_
