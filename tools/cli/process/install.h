#ifndef NANHOUND_TOOLS_CLI_PROCESS_INSTALL_H_
#define NANHOUND_TOOLS_CLI_PROCESS_INSTALL_H_

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tools/cli/process/process.h"

namespace nanhound {

// The Python package folder, whose bin/ holds this executable.
std::filesystem::path PackageFolder();

// The folder that the launcher found, else the one beside the package.
std::filesystem::path TorchFolder();

struct TorchBuild {
  std::string torch_version;     // Of the installed torch.
  std::filesystem::path folder;  // Holds the tracer and nanhound-replay.
};

// The build for the installed torch. Fails, giving the command that makes one,
// if there is none.
absl::StatusOr<TorchBuild> FindTorchBuild();

// How to start the Python that nanhound is installed in.
Launch PythonLaunch(const std::vector<std::string>& arguments);

// How to start nanhound-replay. Fails if it could not load.
absl::StatusOr<Launch> ReplayLaunch(const std::vector<std::string>& arguments);

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_PROCESS_INSTALL_H_
