#include "proto/io/saved_replay.h"

#include <filesystem>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "proto/base/file.h"
#include "proto/base/status_macros.h"

namespace nanhound {

std::string SavedReplayPath(const std::string& json_path) {
  return std::filesystem::path(json_path).replace_extension(".pb");
}

absl::StatusOr<pb::Replay> ReadSavedReplay(const std::string& json_path) {
  const std::string path = SavedReplayPath(json_path);
  if (std::error_code unknown; !std::filesystem::exists(path, unknown)) {
    if (!std::filesystem::exists(json_path, unknown)) {
      return absl::NotFoundError("the finding was not replayed");
    }
    return absl::FailedPreconditionError(
        "An earlier version of nanhound replayed this finding. Run `nanhound "
        "replay` again to see the result here.");
  }
  NANHOUND_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path));
  pb::Replay replay;
  if (!replay.ParseFromString(bytes) || replay.rows().empty()) {
    return absl::DataLossError(
        absl::StrCat(path, " is damaged. Run `nanhound replay` again."));
  }
  return replay;
}

}  // namespace nanhound
