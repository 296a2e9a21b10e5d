#ifndef NANHOUND_PROTO_BASE_PRIVATE_FILE_H_
#define NANHOUND_PROTO_BASE_PRIVATE_FILE_H_

#include <cstdio>
#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace nanhound {

// Fails for anything but a regular file of at most 256 MiB.
absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path);

// Creates `folder` if need be, and proves that a file can be made in it.
absl::Status PrepareFolder(const std::filesystem::path& folder);

// A file being written. If it is new, only its owner can read it.
class PrivateFile {
 public:
  static absl::StatusOr<PrivateFile> Create(const std::filesystem::path& path);

  absl::Status Append(absl::string_view bytes);
  int fd() const { return fileno(file_.get()); }

 private:
  struct Closer {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  std::filesystem::path path_;
  std::unique_ptr<std::FILE, Closer> file_;
};

absl::Status WritePrivateFile(const std::filesystem::path& path,
                              absl::string_view bytes);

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

#endif  // NANHOUND_PROTO_BASE_PRIVATE_FILE_H_
