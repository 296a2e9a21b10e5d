#include "proto/base/file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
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

absl::Status Cannot(absl::string_view verb, const std::string& path,
                    int error) {
  return absl::ErrnoToStatus(
      error, absl::StrCat("cannot ", verb, " ", Printable(path)));
}

absl::Status LastError(absl::string_view verb, const std::string& path) {
  return Cannot(verb, path, errno);
}

}  // namespace

int OpenDescriptor(const std::string& path, int flags, mode_t mode) {
  const int fd = open(path.c_str(), flags | O_CLOEXEC, mode);
  if (fd < 0 || fd > STDERR_FILENO) return fd;
  const int higher = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  const int error = errno;
  close(fd);
  errno = error;
  return higher;
}

absl::StatusOr<InputFile> InputFile::Open(const std::string& path) {
  // Opening a device can have effects, so look first. The flags and the second
  // look cover a file that is swapped in between.
  struct stat info = {};
  if (stat(path.c_str(), &info) != 0) return LastError("open", path);
  NANHOUND_RETURN_IF_ERROR(RequireRegular(info, path));
  InputFile file(OpenDescriptor(path, O_RDONLY | O_NONBLOCK | O_NOCTTY));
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

absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path) {
  constexpr uint64_t kMaxBytes = uint64_t{256} << 20;
  NANHOUND_ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  if (file.size() > kMaxBytes) return Cannot("read", path, EFBIG);
  std::string bytes(file.size(), '\0');
  if (const absl::Status status = file.ReadAt(0, absl::MakeSpan(bytes));
      !status.ok()) {
    return absl::Status(status.code(), absl::StrCat(Printable(path.string()),
                                                    ": ", status.message()));
  }
  return bytes;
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
  const std::string draft =
      absl::StrCat(target, ".", syscall(SYS_gettid), ".tmp");
  unlink(draft.c_str());
  const int fd = OpenDescriptor(draft, O_WRONLY | O_CREAT | O_EXCL, 0666);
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

absl::StatusOr<PrivateFile> PrivateFile::Create(
    const std::filesystem::path& path) {
  PrivateFile file(path, OpenDescriptor(path, O_WRONLY | O_CREAT));
  struct stat info = {};
  if (file.fd_ < 0 || fstat(file.fd_, &info) != 0) {
    return LastError("write", file.path_);
  }
  if (!S_ISREG(info.st_mode)) return file;
  // An empty file that resists is on a file system with no modes, like FAT.
  if ((info.st_mode & (S_IRWXG | S_IRWXO)) != 0 &&
      fchmod(file.fd_, 0600) != 0 && info.st_size > 0) {
    return LastError("keep others from reading", file.path_);
  }
  if (ftruncate(file.fd_, 0) != 0) return LastError("write", file.path_);
  return file;
}

PrivateFile::~PrivateFile() {
  if (fd_ >= 0) close(fd_);
}

absl::Status PrivateFile::Append(absl::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(fd_, bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return Cannot("write", path_, count < 0 ? errno : ENOSPC);
    bytes.remove_prefix(count);
  }
  return absl::OkStatus();
}

absl::Status WritePrivateFile(const std::filesystem::path& path,
                              absl::string_view bytes) {
  NANHOUND_ASSIGN_OR_RETURN(PrivateFile file, PrivateFile::Create(path));
  return file.Append(bytes);
}

absl::Status PrepareFolder(const std::filesystem::path& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) return Cannot("create the folder", folder, error.value());
  // access() passes for root, on a full disk and on some network file systems.
  std::string probe = folder / ".nanhound-probe-XXXXXX";
  const int fd = mkostemp(probe.data(), O_CLOEXEC);
  if (fd < 0) return LastError("write in", folder);
  // Some file systems keep a short file in its inode, and need no free block.
  absl::Status status = WriteAt(fd, 0, std::string(512, '.'));
  close(fd);
  unlink(probe.c_str());
  if (status.ok()) return status;
  return {status.code(), absl::StrCat("the folder ", Printable(folder.string()),
                                      " takes no data: ", status.message())};
}

absl::StatusOr<std::unique_ptr<ScratchFolder>> ScratchFolder::Create() {
  std::error_code error;
  const std::filesystem::path parent =
      std::filesystem::temp_directory_path(error);
  if (error) return Cannot("use", "the temporary folder", error.value());
  std::string path = std::filesystem::absolute(parent) / "nanhound-XXXXXX";
  if (mkdtemp(path.data()) == nullptr) return LastError("write in", parent);
  return std::unique_ptr<ScratchFolder>(new ScratchFolder(path));
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace nanhound
