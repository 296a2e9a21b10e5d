#ifndef NANHOUND_TOOLS_CLI_BISECT_REPLAY_CLIENT_H_
#define NANHOUND_TOOLS_CLI_BISECT_REPLAY_CLIENT_H_

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/options.pb.h"
#include "proto/replay.pb.h"
#include "tools/cli/commands/commands.h"

namespace nanhound {

struct ReplayReply {
  // An error also if the process died without an answer.
  pb::ReplayAnswer answer;
  int interrupt = 0;  // As in Exit.
};

// Runs nanhound-replay to its end. `arguments` start with its subcommand. Fails
// only if it could not be started.
absl::StatusOr<ReplayReply> AskReplay(std::vector<std::string> arguments);

// What `nanhound-replay bisect` made of one finding.
struct SliceBisection {
  // The sites it proposes, proven on the slice or not, with those it was given.
  pb::Fix fix;
  std::optional<bool> fp32_cures;
  std::string reason;
  std::vector<std::string> advice;
  int interrupt = 0;  // As in Exit.
};

// Bisects finding `number` of the run in `folder`, where it also keeps its own
// files. The sites of `from` stay promoted. If nanhound-replay gives no answer,
// `reason` says why.
absl::StatusOr<SliceBisection> BisectSlice(const std::filesystem::path& folder,
                                           int number, const pb::Fix& from,
                                           const BisectFlags& flags);

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_BISECT_REPLAY_CLIENT_H_
