#ifndef NANHOUND_PROTO_BASE_FILE_H_
#define NANHOUND_PROTO_BASE_FILE_H_

#include <cstdint>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace nanhound {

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

// Writes all of `bytes`, or fails. Never raises SIGXFSZ.
absl::Status WriteAt(int fd, uint64_t offset, absl::string_view bytes);

// Readers of `path` see its old contents or `bytes`, never a part.
absl::Status ReplaceFile(const std::string& path, absl::string_view bytes);

}  // namespace nanhound

#endif  // NANHOUND_PROTO_BASE_FILE_H_
