#ifndef NANHOUND_REPLAY_ORIGIN_CHECK_H_
#define NANHOUND_REPLAY_ORIGIN_CHECK_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "replay/loaded_slice.h"
#include "replay/results.h"

namespace nanhound::replay {

// Runs `origin`, a program made from OriginAlone(), and checks it against its
// saved outputs. On the recorded type of device the same elements must be NaN,
// +Inf and -Inf; on another, it is enough that some are non-finite. Throws as
// Execution does.
absl::StatusOr<OriginCheck> Reproduce(LoadedSlice& origin);

// Also compares its precisions element by element.
absl::StatusOr<OriginCheck> CheckOrigin(
    LoadedSlice& origin, const std::vector<std::string>& what_ifs);

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_ORIGIN_CHECK_H_
