// Advice that is chosen by an op's name often fails: a clamp that ends the NaN
// may leave a loss of a million. So each candidate is run on the slice first.
// docs/replay.md says what it takes to pass.
#ifndef NANHOUND_REPLAY_REMEDY_SEARCH_H_
#define NANHOUND_REPLAY_REMEDY_SEARCH_H_

#include <vector>

#include "absl/status/statusor.h"
#include "proto/replay.pb.h"
#include "replay/loaded_slice.h"

namespace nanhound::replay {

// The few best candidates that cure `slice`, which is that of `finding` and
// must reproduce its fault. `fp32_cures` says that the fp32 run is free of the
// fault, and so shows the right results. Runs the slice up to about 40 times,
// though seldom over 10, and throws as Execution does.
absl::StatusOr<std::vector<pb::Remedy>> SearchForRemedies(
    const pb::Finding& finding, LoadedSlice& slice, bool fp32_cures);

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_REMEDY_SEARCH_H_
