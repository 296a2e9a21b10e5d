// Says how a site of a saved step comes to add its error.
#ifndef NANHOUND_REPLAY_ERROR_CAUSE_H_
#define NANHOUND_REPLAY_ERROR_CAUSE_H_

#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "proto/replay.pb.h"
#include "replay/step_runs.h"

namespace nanhound::replay {

// The largest relative error of one rounding to the dtype.
double RoundingOf(absl::string_view dtype);

// Runs the step side by side in two plans that differ only in the site's `ops`,
// which are in order. It throws if memory runs out.
absl::StatusOr<pb::Comparison::Suspect> ExplainSite(LoadedSlice& loaded,
                                                    StepRuns& runs,
                                                    const std::vector<int>& ops,
                                                    const PrecisionPlan& low,
                                                    const PrecisionPlan& wide);

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_ERROR_CAUSE_H_
