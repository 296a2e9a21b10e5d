// A trial is the user's real job, which saves checkpoints and deletes old ones.
// It must be able to do so, and yet leave the user's files as they were, and
// the next trial must start from the same state. So what it writes to a file
// that exists goes to a private copy, what it deletes is only hidden from it,
// and what it creates is removed afterwards.
#ifndef NANHOUND_TOOLS_CLI_BISECT_TRIAL_FILES_H_
#define NANHOUND_TOOLS_CLI_BISECT_TRIAL_FILES_H_

#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <vector>

namespace nanhound {

// What is to become of a system call.
struct FileAnswer {
  // If set, the call must not run, and gives this errno, or succeeds if it is
  // 0.
  std::optional<int> result;
  // Else it runs, on this file instead of its own unless this is empty.
  std::filesystem::path copy;
};

// Decides each file operation of one trial before it happens. Paths are
// absolute, with no symbolic link before their last part. Methods throw
// filesystem_error if a copy fails. Not thread-safe.
class TrialFiles {
 public:
  using Path = std::filesystem::path;

  // Copies go into `copies`. Nothing is guarded in `scratch`, which holds it.
  TrialFiles(Path scratch, Path copies);
  TrialFiles(const TrialFiles&) = delete;
  TrialFiles& operator=(const TrialFiles&) = delete;
  // Removes what the trial created, but for downloads and compiled code.
  ~TrialFiles();

  // Whether the trial sees any file otherwise than it really is.
  bool differs() const { return !changed_.empty(); }
  bool IsChanged(const Path& path) const { return changed_.contains(path); }

  FileAnswer Look(const Path& path) const;
  FileAnswer Open(const Path& path, int flags);
  FileAnswer Create(const Path& path);  // A folder or a symbolic link.
  FileAnswer Link(const Path& from, const Path& to);
  FileAnswer Remove(const Path& path, bool is_folder);
  FileAnswer Rename(const Path& from, const Path& to);

 private:
  // Whether it exists, and was there before the trial.
  bool IsUsers(const Path& path) const;
  bool IsDeleted(const Path& path) const;
  bool IsCache(const Path& path) const;
  // Where the trial's writes to `path` go. It makes no file.
  Path Destination(const Path& path);
  void Transfer(const Path& from, const Path& to, bool keep);

  const Path scratch_;
  const Path copies_;
  std::vector<Path> caches_;
  std::set<Path> created_;
  // The user's files that the trial sees otherwise: each one's copy, or an
  // empty path if the trial deleted it.
  std::map<Path, Path> changed_;
  int next_copy_ = 0;
};

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_BISECT_TRIAL_FILES_H_
