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
#include "tracer/base/coverage.h"

namespace nanhound {

// A finding with its tensors, all in host memory.
struct Draft {
  pb::Finding finding;
  std::vector<at::Tensor> blobs;  // Blob n is blobs[n - 1].
};

// This process's trace file. It is made at the first write, when the rank is
// likelier to be known. A write that fails is only recorded as a loss. Guarded
// by the Tracer's lock.
class TraceOutput {
 public:
  TraceOutput(const pb::Options& options, Coverage* coverage);

  void UseGpu(c10::Device device) { gpu_ = device; }
  const std::optional<c10::Device>& gpu() const { return gpu_; }

  void Write(Draft draft);
  void Write(pb::Summary summary);

  uint64_t blob_bytes() const { return blob_bytes_; }
  bool used() const { return tried_; }

 private:
  bool Open();
  void WriteBlobs(Draft& draft);
  void WriteRecord(const pb::Record& record);

  const std::string folder_;
  const std::string run_id_;
  const int64_t start_time_ns_;
  Coverage* const coverage_;
  std::optional<c10::Device> gpu_;
  std::unique_ptr<TraceWriter> writer_;
  bool tried_ = false;
  uint64_t blob_bytes_ = 0;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_FINDING_TRACE_OUTPUT_H_
