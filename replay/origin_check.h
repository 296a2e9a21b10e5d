// Replay is worth believing only if it gives what the program got. The trace
// holds the origin's own inputs and outputs, so that op can be checked element
// by element, whatever the rest of the slice lacks.
#ifndef NANHOUND_REPLAY_ORIGIN_CHECK_H_
#define NANHOUND_REPLAY_ORIGIN_CHECK_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "replay/loaded_slice.h"
#include "replay/results.h"

namespace nanhound::replay {

// Runs `origin`, a slice made by OriginAlone(), and checks it against its saved
// outputs. The same elements must be NaN, +Inf and -Inf, unless rounding may
// differ: then it is enough that some are non-finite. Throws as Execution does.
absl::StatusOr<OriginCheck> Reproduce(LoadedSlice& origin);

// Also compares its precisions element by element.
absl::StatusOr<OriginCheck> CheckOrigin(
    LoadedSlice& origin, const std::vector<std::string>& what_ifs);

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_ORIGIN_CHECK_H_
