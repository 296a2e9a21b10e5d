#include "tools/cli/process/install.h"

#include <algorithm>
#include <system_error>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "nlohmann/json.hpp"
#include "proto/base/file.h"
#include "proto/base/status_macros.h"
#include "proto/print/json.h"

namespace nanhound {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<std::string> InstalledTorchVersion() {
  const fs::path file = TorchFolder() / "version.py";
  const absl::StatusOr<std::string> text = ReadFile(file);
  if (!text.ok()) {
    return absl::NotFoundError(
        absl::StrCat("torch is not installed here: ", text.status().message()));
  }
  for (const absl::string_view line : absl::StrSplit(*text, '\n')) {
    const std::vector<std::string> parts =
        absl::StrSplit(line, absl::ByAnyChar("'\""));
    if (absl::StartsWith(line, "__version__") && parts.size() >= 3) {
      return parts[1];
    }
  }
  return absl::NotFoundError(absl::StrCat(file.string(), " names no version"));
}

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

absl::StatusOr<BuildFacts> ReadBuildFacts() {
  NANHOUND_ASSIGN_OR_RETURN(const Json facts,
                            ReadJson(PackageFolder() / "build_facts.json"));
  return BuildFacts{.torch_version = TextAt(facts, "torch"),
                    .cuda = TextAt(facts, "cuda") == "ON"};
}

absl::Status CheckTorchVersion() {
  NANHOUND_ASSIGN_OR_RETURN(const BuildFacts facts, ReadBuildFacts());
  NANHOUND_ASSIGN_OR_RETURN(const std::string installed,
                            InstalledTorchVersion());
  if (installed == facts.torch_version) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "this nanhound was built for torch ", facts.torch_version, ", but torch ",
      installed,
      " is installed. Rebuild it: pip install --force-reinstall --no-deps "
      "--no-cache-dir <the nanhound source folder or git URL>"));
}

Launch PythonLaunch(const std::vector<std::string>& arguments) {
  const std::string python = Variable("NANHOUND_PYTHON");
  Launch launch = {.command = arguments};
  launch.command.insert(launch.command.begin(),
                        python.empty() ? "python3" : python);
  return launch;
}

absl::StatusOr<Launch> ReplayLaunch(const std::vector<std::string>& arguments) {
  NANHOUND_RETURN_IF_ERROR(CheckTorchVersion());
  Launch launch;
  launch.command = arguments;
  launch.command.insert(launch.command.begin(),
                        PackageFolder() / "bin" / "nanhound-replay");
  launch.variables["LD_LIBRARY_PATH"] =
      Prepended(TorchLibraryPath(), "LD_LIBRARY_PATH");
  return launch;
}

}  // namespace nanhound
