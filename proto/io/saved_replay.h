// `nanhound report` shows a finding's replay or comparison, but cannot run one:
// it has no LibTorch. So nanhound-replay leaves its result beside the trace.
#ifndef NANHOUND_PROTO_IO_SAVED_REPLAY_H_
#define NANHOUND_PROTO_IO_SAVED_REPLAY_H_

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "proto/replay.pb.h"

namespace nanhound {

// Where the message lies, given the path of the public JSON beside it.
std::string SavedReplayPath(const std::string& json_path);

// Writes `json` at `json_path`, for the user's own tools, and the message
// beside it. They hold values from the trace, so only their owner can read
// them.
absl::Status SaveReplay(const pb::Replay& replay, absl::string_view json,
                        const std::string& json_path);

// NotFound if the finding was never replayed. Any other error is a sentence for
// the user. The file may be a stranger's, so its indices may point anywhere.
absl::StatusOr<pb::Replay> ReadSavedReplay(const std::string& json_path);

absl::Status SaveComparison(const pb::Comparison& comparison,
                            const std::string& path);
// Empty if there is none, or it is damaged.
std::optional<pb::Comparison> ReadSavedComparison(const std::string& path);

}  // namespace nanhound

#endif  // NANHOUND_PROTO_IO_SAVED_REPLAY_H_
