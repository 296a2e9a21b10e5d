#ifndef NANHOUND_TRACER_FINDING_TRACE_OUTPUT_H_
#define NANHOUND_TRACER_FINDING_TRACE_OUTPUT_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "proto/io/trace_writer.h"
#include "proto/options.pb.h"

namespace nanhound {

// A finding with its tensors, which are contiguous and may be on a GPU.
struct Draft {
  pb::Finding finding;
  std::vector<at::Tensor> blobs;  // Blob n is blobs[n - 1].
};

// This process's trace file, which is made at the first write. No failure
// reaches the program: it is told once on stderr, and noted in the trace so
// that the run is not called clean. Not thread-safe; the Tracer's lock guards
// it.
class TraceOutput {
 public:
  explicit TraceOutput(const pb::Options& options);

  void UseGpu(c10::Device device) { gpu_ = device; }
  const std::optional<c10::Device>& gpu() const { return gpu_; }

  void Write(Draft draft);
  void Write(pb::Summary summary);

  uint64_t blob_bytes() const { return blob_bytes_; }
  bool used() const { return tried_; }

 private:
  // Makes sure that `writer_` has a file in the folder that starts with a true
  // header. False if it has none at all.
  bool Open(pb::Header header);
  absl::Status StartFile(pb::Header header);
  void WriteBlobs(Draft& draft);
  void NoteLoss(absl::string_view cause);

  const std::string folder_;
  const std::string run_id_;
  const int64_t start_time_ns_;
  std::optional<c10::Device> gpu_;
  std::unique_ptr<TraceWriter> writer_;
  pb::Header header_;  // The file's.
  std::string
      empty_file_;    // Left in place of a trace that could not be started.
  std::string loss_;  // Why something was lost, if anything was.
  bool tried_ = false;
  bool wrote_finding_ = false;
  uint64_t blob_bytes_ = 0;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_FINDING_TRACE_OUTPUT_H_
