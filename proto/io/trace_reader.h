#ifndef NANHOUND_PROTO_IO_TRACE_READER_H_
#define NANHOUND_PROTO_IO_TRACE_READER_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "proto/trace.pb.h"

namespace nanhound {

// A trace file, which may be damaged or hostile. Opening reads every
// record but the tensor bytes, which are read and verified on demand.
// It holds no descriptor in between, as a run may have more traces than a
// process may open. Thread-safe once open.
class TraceReader {
 public:
  // Fails, naming the cause, if the file is missing, empty, foreign or of a
  // newer format. Lesser damage is listed in problems().
  static absl::StatusOr<std::unique_ptr<TraceReader>> Open(
      const std::string& path);

  TraceReader(const TraceReader&) = delete;
  TraceReader& operator=(const TraceReader&) = delete;
  ~TraceReader();

  const std::string& path() const { return path_; }
  const pb::Header& header() const { return header_; }
  const std::vector<pb::Finding>& findings() const { return findings_; }
  // The last one written. Unless it says `finished`, the process was killed or
  // is still running. A Record.write_error is added to it as a blinding gap.
  const pb::Summary& summary() const { return summary_; }
  // What could not be read, in sentences.
  const std::vector<std::string>& problems() const { return problems_; }

  // Never more than the file holds, so it is safe to allocate.
  absl::StatusOr<uint64_t> BlobBytes(uint64_t blob) const;

  // Fills `out`, which must be the blob's size. Fails if any of the blob is
  // missing or does not match its checksum.
  absl::Status ReadBlob(uint64_t blob, absl::Span<char> out) const;

 private:
  class Loader;
  struct Blobs;

  TraceReader();

  std::unique_ptr<Blobs> blobs_;
  std::string path_;
  pb::Header header_;
  std::vector<pb::Finding> findings_;
  pb::Summary summary_;
  std::vector<std::string> problems_;
};

}  // namespace nanhound

#endif  // NANHOUND_PROTO_IO_TRACE_READER_H_
