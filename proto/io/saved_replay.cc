#include "proto/io/saved_replay.h"

#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "proto/base/file.h"
#include "proto/base/status_macros.h"

namespace nanhound {
namespace {

// The folder may have come from a stranger. If it has a link at `path`, this
// replaces the link, where ReplaceFile() would overwrite the link's target.
absl::Status ReplaceEntry(const std::string& path, absl::string_view bytes) {
  std::string draft = path + ".XXXXXX";
  const int fd = mkstemp(draft.data());
  if (fd < 0) return absl::ErrnoToStatus(errno, path);
  absl::Status status = WriteAt(fd, 0, bytes);
  if (status.ok() && std::rename(draft.c_str(), path.c_str()) != 0) {
    status = absl::ErrnoToStatus(errno, path);
  }
  close(fd);
  if (!status.ok()) unlink(draft.c_str());
  return status;
}

}  // namespace

std::string SavedReplayPath(const std::string& json_path) {
  return std::filesystem::path(json_path).replace_extension(".pb");
}

absl::Status SaveReplay(const pb::Replay& replay, absl::string_view json,
                        const std::string& json_path) {
  NANHOUND_RETURN_IF_ERROR(
      ReplaceEntry(SavedReplayPath(json_path), replay.SerializeAsString()));
  return ReplaceEntry(json_path, json);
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

absl::Status SaveComparison(const pb::Comparison& comparison,
                            const std::string& path) {
  return ReplaceEntry(path, comparison.SerializeAsString());
}

std::optional<pb::Comparison> ReadSavedComparison(const std::string& path) {
  const absl::StatusOr<std::string> bytes = ReadFile(path);
  pb::Comparison comparison;
  if (!bytes.ok() || !comparison.ParseFromString(*bytes) ||
      comparison.measures().empty()) {
    return std::nullopt;
  }
  return comparison;
}

}  // namespace nanhound
