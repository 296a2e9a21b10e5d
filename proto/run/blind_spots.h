#ifndef NANHOUND_PROTO_RUN_BLIND_SPOTS_H_
#define NANHOUND_PROTO_RUN_BLIND_SPOTS_H_

// A run with no findings is clean only if nanhound watched all of it. Every
// report, and the exit status, ask here whether it did.

#include <string>
#include <vector>

#include "proto/run/run.h"

namespace nanhound {

// Each part of `run` that may hide a finding, as a phrase with the cause and
// the remedy: tracing could not start, or stopped, or a trace is unfinished,
// could not be written or cannot be read. The phrases may hold text from a
// trace.
//
// A helper process that was killed before it finished any step does not count,
// since healthy programs end their workers that way.
std::vector<std::string> BlindSpots(const Run& run);

}  // namespace nanhound

#endif  // NANHOUND_PROTO_RUN_BLIND_SPOTS_H_
