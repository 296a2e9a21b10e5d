#include "proto/status_macros.h"
#include "tools/cli/commands.h"
#include "tools/cli/install.h"
#include "tools/cli/process.h"

namespace nanhound {

absl::StatusOr<int> ReplayCommand(const std::vector<std::string>& arguments) {
  NANHOUND_ASSIGN_OR_RETURN(const Launch launch, ReplayLaunch(arguments));
  return Become(launch);
}

}  // namespace nanhound
