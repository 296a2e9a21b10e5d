// A check that failed must never go unreported, even if no op can be blamed.
#ifndef NANHOUND_TRACER_WATCH_UNEXPLAINED_H_
#define NANHOUND_TRACER_WATCH_UNEXPLAINED_H_

#include <cstdint>

#include "tracer/step_log/step_checks.h"
#include "tracer/step_log/step_log.h"
#include "tracer/tracer.h"
#include "tracer/watch/rerun.h"

namespace nanhound {

// Saves a finding for a check that did not fail again in the rerun: a transient
// fault, a value from another rank, or one that the rerun's flaw hides.
void ReportUnexplained(const FailedCheck& check, int64_t step,
                       const StepLog& log, const RerunResult& rerun,
                       Tracer* tracer);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_WATCH_UNEXPLAINED_H_
