#include "proto/base/private_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "proto/base/status_macros.h"

namespace nanhound {
namespace {

namespace fs = std::filesystem;

absl::Status Cannot(absl::string_view verb, const fs::path& path,
                    absl::string_view why) {
  return absl::FailedPreconditionError(
      absl::StrCat("cannot ", verb, " ", path.string(), ": ", why));
}

}  // namespace

absl::StatusOr<std::string> ReadFile(const fs::path& path) {
  constexpr uintmax_t kMaxBytes = uintmax_t{256} << 20;
  std::error_code error;
  const uintmax_t size = fs::file_size(path, error);
  if (error) return Cannot("read", path, error.message());
  if (size > kMaxBytes) return Cannot("read", path, "it is too large");
  std::string bytes(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(bytes.data(), size)) {
    return Cannot("read", path, std::strerror(errno));
  }
  return bytes;
}

absl::Status PrepareFolder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) return Cannot("create the folder", folder, error.message());
  // access() passes for root, and on some network file systems.
  std::string probe = folder / ".nanhound-probe-XXXXXX";
  const int fd = mkstemp(probe.data());
  if (fd < 0) return Cannot("write in", folder, std::strerror(errno));
  close(fd);
  unlink(probe.c_str());
  return absl::OkStatus();
}

absl::StatusOr<PrivateFile> PrivateFile::Create(const fs::path& path) {
  const int fd =
      open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
  PrivateFile file;
  file.path_ = path;
  if (fd >= 0) file.file_.reset(fdopen(fd, "wb"));
  if (file.file_ == nullptr) return Cannot("write", path, std::strerror(errno));
  return file;
}

absl::Status PrivateFile::Append(absl::string_view bytes) {
  if (std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) != bytes.size() ||
      std::fflush(file_.get()) != 0) {
    return Cannot("write", path_, std::strerror(errno));
  }
  return absl::OkStatus();
}

absl::Status WritePrivateFile(const fs::path& path, absl::string_view bytes) {
  NANHOUND_ASSIGN_OR_RETURN(PrivateFile file, PrivateFile::Create(path));
  return file.Append(bytes);
}

absl::StatusOr<std::unique_ptr<ScratchFolder>> ScratchFolder::Create() {
  std::error_code error;
  const fs::path parent = fs::temp_directory_path(error);
  if (error) return Cannot("use", "the temporary folder", error.message());
  std::string path = fs::absolute(parent) / "nanhound-XXXXXX";
  if (mkdtemp(path.data()) == nullptr) {
    return Cannot("write in", parent, std::strerror(errno));
  }
  return std::unique_ptr<ScratchFolder>(new ScratchFolder(path));
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

}  // namespace nanhound
