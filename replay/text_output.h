#ifndef NANHOUND_REPLAY_TEXT_OUTPUT_H_
#define NANHOUND_REPLAY_TEXT_OUTPUT_H_

#include <string>

#include "proto/trace.pb.h"
#include "replay/bisect.h"
#include "replay/cause.h"

// Reports for a terminal. All text from the trace is made printable.
namespace nanhound::replay {

std::string DiagnosisText(const pb::Slice& slice, const Diagnosis& diagnosis);

// `saved_to` is where the fix was written, if it was.
std::string BisectionText(const Bisection& bisection,
                          const std::string& saved_to);

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_TEXT_OUTPUT_H_
