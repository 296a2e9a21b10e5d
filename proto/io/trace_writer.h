#ifndef NANHOUND_PROTO_IO_TRACE_WRITER_H_
#define NANHOUND_PROTO_IO_TRACE_WRITER_H_

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "proto/trace.pb.h"

namespace nanhound {

// Appends records to a new trace file, which only its owner can read.
//
// Nothing is buffered: a record is with the kernel when its call returns, so
// it survives SIGKILL, and a forked child has nothing to flush. A failed write
// is rolled back, so that a smaller record can follow it on a full disk. No
// call raises a signal. Not thread-safe.
class TraceWriter {
 public:
  // Fails if `path` exists.
  static absl::StatusOr<std::unique_ptr<TraceWriter>> Create(
      const std::string& path);

  TraceWriter(const TraceWriter&) = delete;
  TraceWriter& operator=(const TraceWriter&) = delete;
  ~TraceWriter();

  absl::Status Write(const pb::Record& record);

  // Writes `bytes` in chunks and returns the id of the blob, which is not 0.
  absl::StatusOr<uint64_t> WriteBlob(absl::string_view bytes);

 private:
  explicit TraceWriter(int fd) : fd_(fd) {}

  // Each advances `size_`, and leaves the rollback to its caller.
  absl::Status Append(absl::string_view bytes);
  absl::Status AppendChunks(uint64_t blob, absl::string_view bytes);

  // Cuts the file back to `size` unless `status`, which it returns, is OK.
  absl::Status RollBackIfFailed(absl::Status status, uint64_t size);

  int fd_;
  uint64_t size_ = 0;
  uint64_t last_blob_ = 0;
};

}  // namespace nanhound

#endif  // NANHOUND_PROTO_IO_TRACE_WRITER_H_
