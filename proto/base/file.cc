#include "proto/base/file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "proto/base/status_macros.h"
#include "proto/base/text.h"

namespace nanhound {
namespace {

absl::Status RequireRegular(const struct stat& info, const std::string& path) {
  if (S_ISREG(info.st_mode)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      Printable(path), S_ISDIR(info.st_mode) ? " is a folder, not a file"
                                             : " is not a regular file"));
}

absl::Status LastError(absl::string_view verb, const std::string& path) {
  const int error = errno;
  return absl::ErrnoToStatus(
      error, absl::StrCat("cannot ", verb, " ", Printable(path)));
}

}  // namespace

absl::StatusOr<InputFile> InputFile::Open(const std::string& path) {
  // Opening a device can have effects, so look first. The flags and the second
  // look cover a file that is swapped in between.
  struct stat info = {};
  if (stat(path.c_str(), &info) != 0) return LastError("open", path);
  NANHOUND_RETURN_IF_ERROR(RequireRegular(info, path));
  InputFile file(
      open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY));
  if (file.fd_ < 0 || fstat(file.fd_, &info) != 0) {
    return LastError("open", path);
  }
  NANHOUND_RETURN_IF_ERROR(RequireRegular(info, path));
  file.size_ = info.st_size;
  return file;
}

InputFile::~InputFile() {
  if (fd_ >= 0) close(fd_);
}

absl::Status InputFile::ReadAt(uint64_t offset, absl::Span<char> out) const {
  while (!out.empty()) {
    const ssize_t count = pread(fd_, out.data(), out.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return absl::ErrnoToStatus(errno, "cannot read the file");
    if (count == 0) return absl::DataLossError("the file shrank while open");
    out.remove_prefix(count);
    offset += count;
  }
  return absl::OkStatus();
}

absl::Status WriteAt(int fd, uint64_t offset, absl::string_view bytes) {
  // Asking first leaves the host's signal mask and handlers alone.
  rlimit limit = {};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 &&
      offset + bytes.size() > limit.rlim_cur) {
    return absl::ResourceExhaustedError(
        "cannot write the file: it would pass the size limit (ulimit -f)");
  }
  while (!bytes.empty()) {
    const ssize_t count = pwrite(fd, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) {
      return absl::ErrnoToStatus(count < 0 ? errno : ENOSPC,
                                 "cannot write the file");
    }
    bytes.remove_prefix(count);
    offset += count;
  }
  return absl::OkStatus();
}

absl::Status ReplaceFile(const std::string& path, absl::string_view bytes) {
  // A rename would replace a link or a device instead of writing to it.
  std::string target = path;
  if (struct stat info = {}; stat(path.c_str(), &info) == 0) {
    NANHOUND_RETURN_IF_ERROR(RequireRegular(info, path));
    std::error_code error;
    target = std::filesystem::canonical(path, error);
    if (error) return LastError("write", path);
  }
  const std::string draft = absl::StrCat(target, ".", gettid(), ".tmp");
  unlink(draft.c_str());
  const int fd =
      open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (fd < 0) return LastError("write", path);
  absl::Status status = WriteAt(fd, 0, bytes);
  if (status.ok() &&
      (fsync(fd) != 0 || std::rename(draft.c_str(), target.c_str()) != 0)) {
    status = LastError("write", path);
  }
  close(fd);
  if (!status.ok()) unlink(draft.c_str());
  return status;
}

}  // namespace nanhound
