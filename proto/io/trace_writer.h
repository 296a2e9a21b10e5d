#ifndef NANHOUND_PROTO_IO_TRACE_WRITER_H_
#define NANHOUND_PROTO_IO_TRACE_WRITER_H_

#include <sys/stat.h>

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
// call raises a signal. If the program closes the file's descriptor, as a
// daemon does, the file is opened again. Not thread-safe.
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

  // Writes a blank Record.write_error, for NoteWriteError() to fill in.
  absl::Status ReserveWriteError();

  // Tells readers that something is missing from the trace, even if the disk is
  // full. A long `cause` is cut. Fails unless ReserveWriteError() succeeded.
  absl::Status NoteWriteError(absl::string_view cause);

  const std::string& path() const { return path_; }

 private:
  TraceWriter(std::string path, int fd);

  // False once the program has closed `fd_`, which may now be a file of its
  // own.
  bool OwnsDescriptor() const;
  absl::Status ReopenIfClosed();

  // Each advances `size_`, and leaves the rollback to its caller.
  absl::Status Append(absl::string_view bytes);
  absl::Status AppendChunks(uint64_t blob, absl::string_view bytes);

  // Cuts the file back to `size` unless `status`, which it returns, is OK.
  absl::Status RollBackIfFailed(absl::Status status, uint64_t size);

  const std::string path_;
  int fd_;
  struct stat identity_ = {};
  uint64_t write_error_offset_ = 0;
  uint64_t size_ = 0;
  uint64_t last_blob_ = 0;
};

}  // namespace nanhound

#endif  // NANHOUND_PROTO_IO_TRACE_WRITER_H_
