#ifndef NANHOUND_TOOLS_CLI_BISECT_PROGRAM_BISECTION_H_
#define NANHOUND_TOOLS_CLI_BISECT_PROGRAM_BISECTION_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/options.pb.h"
#include "tools/cli/commands/commands.h"

namespace nanhound {

struct FixOutcome {
  bool verified = false;
  std::string reason;
  pb::Fix fix;  // As far as the search got.
  std::optional<bool> fp32_cures;
  std::vector<std::string> advice;
  std::vector<std::string> warnings;  // That remain with the fix.
  int runs = 0;                       // The fp32 reference included.
  std::optional<double> last_loss;
  std::optional<double> fp32_last_loss;
  int interrupt = 0;  // A signal that ended the search.
};

// Runs flags.command, bisects its first finding, and runs it again with the
// sites found, until it is clean; then compares it with a run all in fp32.
// Progress and the program's own output go to stderr.
absl::StatusOr<FixOutcome> SearchForFix(const BisectFlags& flags);

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_BISECT_PROGRAM_BISECTION_H_
