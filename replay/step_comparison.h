// bf16 seldom overflows. It trains a worse model in silence, so there is no NaN
// to follow back. This compares a saved step with fp32, tells a fault from the
// step's own sensitivity to rounding, and finds the sites that add the error.
#ifndef NANHOUND_REPLAY_STEP_COMPARISON_H_
#define NANHOUND_REPLAY_STEP_COMPARISON_H_

#include "absl/status/statusor.h"
#include "proto/replay.pb.h"
#include "replay/loaded_slice.h"
#include "replay/results.h"

namespace nanhound::replay {

// If it takes long, it tells of its progress on stderr. It throws if memory
// runs out.
absl::StatusOr<pb::Comparison> CompareWithFp32(LoadedSlice& loaded,
                                               Depth depth);

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_STEP_COMPARISON_H_
