#ifndef NANHOUND_REPLAY_BISECT_H_
#define NANHOUND_REPLAY_BISECT_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/options.pb.h"
#include "replay/replayer.h"

namespace nanhound::replay {

struct Bisection {
  bool verified = false;  // `fix` cures the slice.
  std::optional<bool> fp32_cures;
  std::string reason;  // In printable sentences, like `advice`.
  // If not verified, the best guess where there is one.
  pb::Fix fix;
  std::vector<std::string> advice;
};

// Finds sites to add to those of `from`, and to those that the recording
// promoted, so that the slice is cured. Without any one of them the fault comes
// back. With `margin`, a few more stay if they keep the origin's inputs close
// to those of fp32.
absl::StatusOr<Bisection> Bisect(Replayer& replayer, const pb::Fix& from,
                                 bool margin);

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_BISECT_H_
