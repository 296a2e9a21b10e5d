// `compare` runs in a process of its own, on a step that was saved. This turns
// a step log into a slice that loads the step's inputs and has all of its ops.
#ifndef NANHOUND_TRACER_WATCH_STEP_ENCODER_H_
#define NANHOUND_TRACER_WATCH_STEP_ENCODER_H_

#include "absl/status/statusor.h"
#include "tracer/finding/trace_output.h"
#include "tracer/step_log/step_log.h"

namespace nanhound {

// Only the slice of the finding is set. It fails, with a sentence for the user,
// if the step could not be run from it. It waits for the device, and throws if
// memory runs out.
absl::StatusOr<Draft> EncodeStep(const StepLog& log, StepStorages::Host& host);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_WATCH_STEP_ENCODER_H_
