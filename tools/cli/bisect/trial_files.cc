#include "tools/cli/bisect/trial_files.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <string>
#include <system_error>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "tools/cli/process/process.h"

namespace nanhound {
namespace {

namespace fs = std::filesystem;

bool IsBeneath(const fs::path& path, const fs::path& folder) {
  return std::mismatch(folder.begin(), folder.end(), path.begin(), path.end())
             .first == folder.end();
}

fs::file_status LinkStatus(const fs::path& path) {
  std::error_code missing;
  return fs::symlink_status(path, missing);
}

std::vector<fs::path> Children(const fs::path& folder) {
  return {fs::directory_iterator(folder), fs::directory_iterator()};
}

}  // namespace

TrialFiles::TrialFiles(Path scratch, Path copies)
    : scratch_(std::move(scratch)), copies_(std::move(copies)) {
  for (const auto& [variable, part] : {std::pair{"HF_HOME", "hub"},
                                       {"HF_HOME", "datasets"},
                                       {"HF_HUB_CACHE", "."},
                                       {"HF_DATASETS_CACHE", "."},
                                       {"TORCH_HOME", "hub"},
                                       {"TORCHINDUCTOR_CACHE_DIR", "."},
                                       {"TRITON_CACHE_DIR", "."}}) {
    if (Variable(variable).empty()) continue;
    std::error_code missing;
    Path folder = fs::canonical(Path(Variable(variable)) / part, missing);
    if (!missing) caches_.push_back(std::move(folder));
  }
}

TrialFiles::~TrialFiles() {
  // Children come first. A folder stays if anyone else put something in it.
  for (auto path = created_.rbegin(); path != created_.rend(); ++path) {
    std::error_code ignored;
    if (!IsCache(*path)) fs::remove(*path, ignored);
  }
}

bool TrialFiles::IsCache(const Path& path) const {
  for (const char* part : {"/__pycache__/", "/torchinductor_", "/.triton/",
                           "/.nv/", "/.cache/huggingface/", "/.cache/torch/",
                           "/.cache/torch_extensions/"}) {
    if (absl::StrContains(path.native(), part)) return true;
  }
  return absl::c_any_of(
      caches_, [&](const Path& cache) { return IsBeneath(path, cache); });
}

bool TrialFiles::IsUsers(const Path& path) const {
  if (created_.contains(path) || IsBeneath(path, scratch_) ||
      IsBeneath(path, "/proc") || IsBeneath(path, "/sys")) {
    return false;
  }
  // Devices, pipes and sockets hold nothing that could be lost.
  const fs::file_status status = LinkStatus(path);
  return fs::exists(status) && !fs::is_other(status);
}

bool TrialFiles::IsDeleted(const Path& path) const {
  const auto found = changed_.find(path);
  return found != changed_.end() && found->second.empty();
}

FileAnswer TrialFiles::Look(const Path& path) const {
  if (IsDeleted(path)) return {.result = ENOENT};
  return IsChanged(path) ? FileAnswer{.copy = changed_.at(path)} : FileAnswer{};
}

fs::path TrialFiles::Destination(const Path& path) {
  if (!IsUsers(path)) {
    if (!fs::exists(LinkStatus(path)) && !IsBeneath(path, scratch_)) {
      created_.insert(path);
    }
    return path;
  }
  fs::create_directories(copies_);
  return changed_[path] = copies_ / std::to_string(next_copy_++);
}

FileAnswer TrialFiles::Open(const Path& path, int flags) {
  const bool creates = (flags & O_CREAT) != 0;
  const bool truncates = (flags & O_TRUNC) != 0;
  const bool writes = (flags & O_ACCMODE) != O_RDONLY || truncates;
  if (!creates && (!writes || IsDeleted(path))) return Look(path);
  if (!IsUsers(path)) {
    if (creates) Destination(path);
    return {};
  }
  if (!IsDeleted(path)) {
    if (creates && (flags & O_EXCL) != 0) return {.result = EEXIST};
    if (IsChanged(path) || !writes || !fs::is_regular_file(LinkStatus(path))) {
      return Look(path);
    }
    if (access(path.c_str(), W_OK) != 0) return {.result = errno};
  }
  const bool starts_empty = truncates || IsDeleted(path);
  const Path copy = Destination(path);
  if (starts_empty) {
    const std::ofstream empty(copy);
  } else {
    fs::copy_file(path, copy);
  }
  return {.copy = copy};
}

FileAnswer TrialFiles::Create(const Path& path) {
  if (IsDeleted(path)) {
    // What it held stays hidden. A symbolic link keeps its old target.
    changed_.erase(path);
    return {.result = 0};
  }
  if (!IsUsers(path)) Destination(path);
  return {};
}

FileAnswer TrialFiles::Link(const Path& from, const Path& to) {
  if (IsDeleted(from)) return {.result = ENOENT};
  if (!IsUsers(from) && !IsDeleted(to)) return Create(to);
  if (fs::exists(LinkStatus(to)) && !IsDeleted(to)) return {.result = EEXIST};
  // A write through a real link would reach the user's file.
  Transfer(from, to, /*keep=*/true);
  return {.result = 0};
}

FileAnswer TrialFiles::Remove(const Path& path, bool is_folder) {
  if (!IsUsers(path)) return {};
  // A listing still shows a deleted name, so the trial may delete it again.
  if (IsDeleted(path)) return {.result = 0};
  if (fs::is_directory(LinkStatus(path)) != is_folder) {
    return {.result = is_folder ? ENOTDIR : EISDIR};
  }
  if (is_folder && !absl::c_all_of(Children(path), [&](const Path& child) {
        return IsDeleted(child);
      })) {
    return {.result = ENOTEMPTY};
  }
  changed_[path].clear();
  return {.result = 0};
}

FileAnswer TrialFiles::Rename(const Path& from, const Path& to) {
  if (IsDeleted(from) || !fs::exists(LinkStatus(from))) {
    return {.result = ENOENT};
  }
  if (from == to) return {.result = 0};
  if (IsBeneath(to, from)) return {.result = EINVAL};
  if (!IsUsers(from) && !IsUsers(to)) {
    Destination(to);
    std::vector<Path> moved;
    for (auto path = created_.upper_bound(from);
         path != created_.end() && IsBeneath(*path, from); ++path) {
      moved.push_back(to / path->lexically_relative(from));
    }
    created_.insert(moved.begin(), moved.end());
    return {};
  }
  // As on a real file system, only an empty folder can be replaced.
  if (fs::exists(LinkStatus(to))) {
    const int error =
        Remove(to, fs::is_directory(LinkStatus(from))).result.value_or(0);
    if (error != 0) return {.result = error};
  }
  Transfer(from, to, /*keep=*/false);
  return {.result = 0};
}

// Gives `to` the contents that the trial sees at `from`.
void TrialFiles::Transfer(const Path& from, const Path& to, bool keep) {
  if (IsDeleted(from)) return;
  const Path source = IsChanged(from) ? changed_.at(from) : from;
  if (fs::is_directory(LinkStatus(source))) {
    if (!Create(to).result) fs::create_directory(to);
    for (const Path& child : Children(from)) {
      Transfer(child, to / child.filename(), keep);
    }
  } else {
    const Path target = Destination(to);
    if (fs::exists(LinkStatus(target))) fs::remove(target);
    if (fs::is_symlink(LinkStatus(source))) {
      fs::create_symlink(to.parent_path() / fs::read_symlink(source), target);
    } else {
      fs::copy_file(source, target);
    }
  }
  if (keep) return;
  if (IsUsers(from)) {
    changed_[from].clear();
  } else {
    fs::remove(from);
  }
}

}  // namespace nanhound
