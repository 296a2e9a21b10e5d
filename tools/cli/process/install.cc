#include "tools/cli/process/install.h"

#include <algorithm>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "proto/base/status_macros.h"
#include "proto/base/torch_version.h"
#include "proto/print/phrases.h"

namespace nanhound {
namespace {

namespace fs = std::filesystem;

std::string TorchLibraryPath() {
  std::vector<std::string> folders;
  std::error_code no_nvidia_folder;
  for (const fs::directory_entry& package : fs::directory_iterator(
           TorchFolder().parent_path() / "nvidia", no_nvidia_folder)) {
    folders.push_back(package.path() / "lib");
  }
  std::sort(folders.begin(), folders.end());
  folders.insert(folders.begin(), TorchFolder() / "lib");
  return absl::StrJoin(folders, ":");
}

}  // namespace

fs::path PackageFolder() {
  return fs::read_symlink("/proc/self/exe").parent_path().parent_path();
}

fs::path TorchFolder() {
  const std::string found = Variable("NANHOUND_TORCH");
  return found.empty() ? PackageFolder().parent_path() / "torch"
                       : fs::path(found);
}

absl::StatusOr<TorchBuild> FindTorchBuild() {
  const TorchVersion version = ReadTorchVersion(TorchFolder().c_str());
  if (version.full[0] == '\0') {
    return absl::NotFoundError(
        "torch is not installed here, and this command needs it");
  }
  const fs::path folder =
      PackageFolder() / "lib" / absl::StrCat("torch-", version.build_name);
  if (fs::exists(folder)) return TorchBuild{version.full, folder};
  return absl::FailedPreconditionError(
      absl::StrCat("nanhound has no build for torch ", version.full,
                   ". To make one, run this in nanhound's source folder: ",
                   ShellWord(PythonLaunch({}).command.front()),
                   " -m pip install --force-reinstall --no-deps ."));
}

Launch PythonLaunch(const std::vector<std::string>& arguments) {
  const std::string python = Variable("NANHOUND_PYTHON");
  Launch launch = {.command = arguments};
  launch.command.insert(launch.command.begin(),
                        python.empty() ? "python3" : python);
  return launch;
}

absl::StatusOr<Launch> ReplayLaunch(const std::vector<std::string>& arguments) {
  NANHOUND_ASSIGN_OR_RETURN(const TorchBuild build, FindTorchBuild());
  Launch launch;
  launch.command = arguments;
  launch.command.insert(launch.command.begin(),
                        build.folder / "nanhound-replay");
  launch.variables["LD_LIBRARY_PATH"] =
      Prepended(TorchLibraryPath(), "LD_LIBRARY_PATH");
  // A whole step may fill the card, so no memory may be lost between blocks.
  // What the user has set is meant for the job, and may name another allocator.
  if (!arguments.empty() && arguments[0] != "replay")
    launch.variables["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True";
  return launch;
}

}  // namespace nanhound
