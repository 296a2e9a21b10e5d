#include "proto/base/status_macros.h"
#include "tools/cli/commands/commands.h"
#include "tools/cli/process/install.h"
#include "tools/cli/process/process.h"

namespace nanhound {

absl::StatusOr<int> ReplayCommand(const std::vector<std::string>& arguments) {
  NANHOUND_ASSIGN_OR_RETURN(const Launch launch, ReplayLaunch(arguments));
  return Become(launch);
}

}  // namespace nanhound
