// Replay needs LibTorch, which the command does not link, so the command asks
// another process, nanhound-replay.
#ifndef NANHOUND_TOOLS_CLI_BISECT_REPLAY_CLIENT_H_
#define NANHOUND_TOOLS_CLI_BISECT_REPLAY_CLIENT_H_

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/options.pb.h"
#include "proto/replay.pb.h"
#include "tools/cli/bisect/options.h"

namespace nanhound {

struct ReplayReply {
  // An error also if the process died without an answer.
  pb::ReplayAnswer answer;
  int interrupt = 0;  // As in Exit.
};

// Runs nanhound-replay to its end. `arguments` start with its subcommand. Fails
// only if it could not be started.
absl::StatusOr<ReplayReply> AskReplay(std::vector<std::string> arguments);

// Bisects finding `number` of the run in `folder`, where it also keeps its own
// files. The sites of `from` stay promoted.
absl::StatusOr<ReplayReply> BisectSlice(const std::filesystem::path& folder,
                                        int number, const pb::Fix& from,
                                        const BisectFlags& flags);

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_BISECT_REPLAY_CLIENT_H_
