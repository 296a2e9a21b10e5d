#ifndef NANHOUND_PROTO_BASE_FILE_H_
#define NANHOUND_PROTO_BASE_FILE_H_

// All of nanhound's reading and writing of files. Each error names the file and
// the cause.

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace nanhound {

// Like open(2) with O_CLOEXEC, but never returns 0, 1 or 2. A program that has
// closed a standard stream may still write to it, and would corrupt the file.
int OpenDescriptor(const std::string& path, int flags, mode_t mode = 0600);

// A regular file, open for reading. Thread-safe.
class InputFile {
 public:
  // Refuses folders, pipes and devices, on which a read might never end.
  static absl::StatusOr<InputFile> Open(const std::string& path);

  InputFile(InputFile&& other) noexcept
      : fd_(std::exchange(other.fd_, -1)), size_(other.size_) {}
  ~InputFile();

  // When it was opened.
  uint64_t size() const { return size_; }

  // Fills all of `out`, or fails.
  absl::Status ReadAt(uint64_t offset, absl::Span<char> out) const;

 private:
  explicit InputFile(int fd) : fd_(fd) {}

  int fd_;
  uint64_t size_ = 0;
};

// Fails for anything but a regular file of at most 256 MiB.
absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path);

// Writes all of `bytes`, or fails. Never raises SIGXFSZ.
absl::Status WriteAt(int fd, uint64_t offset, absl::string_view bytes);

// Readers of `path` see its old contents or `bytes`, never a part. The file's
// mode follows the umask, so this is for what holds none of the user's data.
absl::Status ReplaceFile(const std::string& path, absl::string_view bytes);

// A file being written that only its owner can read, as befits whatever is
// made from a trace. It may also be a pipe or a device. Not thread-safe.
class PrivateFile {
 public:
  // An existing file is made private, then emptied.
  static absl::StatusOr<PrivateFile> Create(const std::filesystem::path& path);

  PrivateFile(PrivateFile&& other) noexcept
      : path_(std::move(other.path_)), fd_(std::exchange(other.fd_, -1)) {}
  ~PrivateFile();

  absl::Status Append(absl::string_view bytes);
  int fd() const { return fd_; }

 private:
  PrivateFile(std::string path, int fd) : path_(std::move(path)), fd_(fd) {}

  std::string path_;
  int fd_;
};

absl::Status WritePrivateFile(const std::filesystem::path& path,
                              absl::string_view bytes);

// Creates `folder` if need be, and proves that a file can be written in it.
absl::Status PrepareFolder(const std::filesystem::path& folder);

// A private temporary folder, removed with all it holds by the destructor.
class ScratchFolder {
 public:
  static absl::StatusOr<std::unique_ptr<ScratchFolder>> Create();

  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  const std::filesystem::path& path() const { return path_; }

 private:
  explicit ScratchFolder(const std::string& path) : path_(path) {}

  std::filesystem::path path_;
};

}  // namespace nanhound

#endif  // NANHOUND_PROTO_BASE_FILE_H_
