#ifndef NANHOUND_REPLAY_DELTA_DEBUG_H_
#define NANHOUND_REPLAY_DELTA_DEBUG_H_

#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

// Searches whose every test is a run of the slice, and so must be few.
namespace nanhound::replay {

// The largest k in [0, last] that passes, given that 0 does. It walks back from
// `last` in growing steps and then halves, so where passing is not monotonic it
// finds a late k that passes while k + 1 does not.
absl::StatusOr<int> LatestPassing(
    int last, absl::FunctionRef<absl::StatusOr<bool>(int)> passes);

// Delta debugging: given `items` that pass, a subset that passes, and that
// fails with any one item removed. It tries to drop early items first, and
// keeps the order.
absl::StatusOr<std::vector<int>> Minimize(
    std::vector<int> items,
    absl::FunctionRef<absl::StatusOr<bool>(const std::vector<int>&)> passes);

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_DELTA_DEBUG_H_
