#include "proto/io/trace_folder.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <filesystem>
#include <optional>
#include <system_error>
#include <tuple>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "proto/base/text.h"
#include "proto/io/trace_reader.h"

namespace nanhound {
namespace {

namespace fs = std::filesystem;

constexpr char kExtension[] = ".trace";
constexpr char kRunIdFormat[] = "%E4Y%m%dT%H%M%E6SZ";

std::string RunIdAt(absl::Time time) {
  return absl::FormatTime(kRunIdFormat, time, absl::UTCTimeZone());
}

std::optional<absl::Time> TimeOfRun(absl::string_view run_id) {
  absl::Time time;
  if (!absl::ParseTime(kRunIdFormat, run_id, &time, nullptr) ||
      time == absl::InfiniteFuture() || RunIdAt(time) != run_id) {
    return std::nullopt;
  }
  return time;
}

// Hyphens separate the fields of a file's name, so the host must have none.
std::string HostField(std::string host) {
  for (char& c : host) {
    if (!absl::ascii_isalnum(c) && c != '.') c = '_';
  }
  return host;
}

TraceFile Identify(const fs::path& path) {
  const std::string stem = path.stem();
  const std::vector<std::string> fields = absl::StrSplit(stem, '-');
  if (fields.size() >= 3 && TimeOfRun(fields[0]).has_value()) {
    return {.path = path, .run_id = fields[0], .host = fields[1]};
  }
  const auto trace = TraceReader::Open(path);
  if (!trace.ok() || (*trace)->header().run_id().empty()) {
    return {.path = path, .run_id = fields[0]};
  }
  const pb::Header& header = (*trace)->header();
  return {.path = path,
          .run_id = header.run_id(),
          .host = HostField(header.host())};
}

}  // namespace

absl::StatusOr<std::vector<TraceFile>> ListTraces(const std::string& folder) {
  // Ids that NewRunId() did not make rank last, or "zzz.trace" would stand for
  // the folder for ever.
  std::vector<std::pair<bool, TraceFile>> ranked;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error);
       !error && entry != fs::directory_iterator(); entry.increment(error)) {
    if (entry->path().extension() != kExtension) continue;
    const TraceFile file = Identify(entry->path());
    ranked.emplace_back(TimeOfRun(file.run_id).has_value(), file);
  }
  if (error) {
    return absl::ErrnoToStatus(error.value(),
                               absl::StrCat("cannot list ", Printable(folder)));
  }
  std::sort(ranked.begin(), ranked.end(), [](const auto& a, const auto& b) {
    return std::tie(b.first, b.second.run_id, a.second.path) <
           std::tie(a.first, a.second.run_id, b.second.path);
  });
  std::vector<TraceFile> files;
  files.reserve(ranked.size());
  for (auto& [timed, file] : ranked) files.push_back(std::move(file));
  return files;
}

std::string NewRunId(const std::string& folder) {
  absl::Time time = absl::Now();
  if (const auto files = ListTraces(folder); files.ok() && !files->empty()) {
    if (const auto latest = TimeOfRun(files->front().run_id)) {
      time = std::max(time, *latest + absl::Microseconds(1));
    }
  }
  return RunIdAt(time);
}

std::string NewTracePath(const std::string& folder, absl::string_view run_id) {
  char host[HOST_NAME_MAX + 1] = {};
  gethostname(host, HOST_NAME_MAX);
  const std::string stem =
      fs::path(folder) /
      absl::StrCat(run_id, "-", HostField(host), "-", getpid());
  std::string path = stem + kExtension;
  struct stat info = {};
  for (int n = 1; lstat(path.c_str(), &info) == 0; ++n) {
    path = absl::StrCat(stem, "-", n, kExtension);
  }
  return path;
}

}  // namespace nanhound
