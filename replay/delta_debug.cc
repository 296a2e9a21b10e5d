#include "replay/delta_debug.h"

#include <algorithm>
#include <utility>

#include "proto/base/status_macros.h"

namespace nanhound::replay {

absl::StatusOr<int> LatestPassing(
    int last, absl::FunctionRef<absl::StatusOr<bool>(int)> passes) {
  int good = last;
  int bad = last + 1;
  for (int step = 1; good > 0; step *= 2) {
    NANHOUND_ASSIGN_OR_RETURN(const bool passed, passes(good));
    if (passed) break;
    bad = good;
    good = std::max(0, good - step);
  }
  while (bad - good > 1) {
    const int middle = good + (bad - good) / 2;
    NANHOUND_ASSIGN_OR_RETURN(const bool passed, passes(middle));
    (passed ? good : bad) = middle;
  }
  return good;
}

absl::StatusOr<std::vector<int>> Minimize(
    std::vector<int> items,
    absl::FunctionRef<absl::StatusOr<bool>(const std::vector<int>&)> passes) {
  size_t chunk = items.size();
  while (!items.empty()) {
    chunk = (std::min(chunk, items.size()) + 1) / 2;
    bool dropped = false;
    for (size_t begin = 0; begin < items.size();) {
      std::vector<int> rest = items;
      rest.erase(rest.begin() + begin,
                 rest.begin() + std::min(begin + chunk, rest.size()));
      NANHOUND_ASSIGN_OR_RETURN(const bool passed, passes(rest));
      if (passed) {
        items = std::move(rest);
        dropped = true;
      } else {
        begin += chunk;
      }
    }
    // Dropping one item can make another needless that was needed before.
    if (chunk == 1 && !dropped) break;
  }
  return items;
}

}  // namespace nanhound::replay
