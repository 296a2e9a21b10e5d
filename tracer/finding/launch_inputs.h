// An extension's kernel is no op, so the tape has no record of what it read.
// But its launch shows the pointers that it was given, and the ops before it
// show which tensors lay there. Guarded by the Tracer's lock.
#ifndef NANHOUND_TRACER_FINDING_LAUNCH_INPUTS_H_
#define NANHOUND_TRACER_FINDING_LAUNCH_INPUTS_H_

#include <cstdint>
#include <deque>

#include "tracer/finding/trace_output.h"
#include "tracer/site/launch_log.h"
#include "tracer/tape/tape.h"

namespace nanhound {

// Gives the draft a slice of one op, at the finding's site, whose arguments are
// those tensors. It leaves out the storage `written`, and what exceeds
// `budget`. If there is none, the draft stays as it is. It waits for the
// device.
void SaveInputsOfLaunch(const ForeignLaunch& launch, uint64_t written,
                        const std::deque<Shared<Op>>& tape, int64_t budget,
                        Draft* draft);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_FINDING_LAUNCH_INPUTS_H_
