// Running a whole slice in fp32 shows whether precision is the cause, but a
// user wants to change as little as possible. This finds the few sites that
// matter.
#ifndef NANHOUND_REPLAY_BISECT_H_
#define NANHOUND_REPLAY_BISECT_H_

#include "absl/status/statusor.h"
#include "proto/options.pb.h"
#include "proto/replay.pb.h"
#include "replay/replayer.h"

namespace nanhound::replay {

// Finds sites to add to those of `from`, and to those that the recording
// promoted, so that the slice is cured. Without any one of them the fault comes
// back. With `margin`, a few more stay if they keep the origin's inputs close
// to those of fp32.
absl::StatusOr<pb::Bisection> Bisect(Replayer& replayer, const pb::Fix& from,
                                     bool margin);

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_BISECT_H_
