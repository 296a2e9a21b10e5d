// `compare` runs in a process of its own, on a step that was saved. This turns
// a step log into a slice that loads the step's inputs and has all of its ops.
#ifndef NANHOUND_TRACER_WATCH_STEP_ENCODER_H_
#define NANHOUND_TRACER_WATCH_STEP_ENCODER_H_

#include <cstdint>

#include "absl/strings/string_view.h"
#include "tracer/finding/trace_output.h"
#include "tracer/step_log/step_log.h"

namespace nanhound {

inline constexpr char kHasCompiledGraph[] = "it calls a compiled graph";

// Only the slice of the finding is set. It is an UnsavedStep() if the step
// could not be run from it, or its inputs exceed `most_bytes`. It waits for the
// device, and throws nothing.
Draft EncodeStep(const StepLog& log, StepStorages::Host& host,
                 int64_t most_bytes);

// Its slice has no ops, and says why.
Draft UnsavedStep(absl::string_view why);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_WATCH_STEP_ENCODER_H_
