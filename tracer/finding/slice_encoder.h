// Turns the ops chosen for a slice into its message, and copies to the host the
// tensors that replay cannot compute.
#ifndef NANHOUND_TRACER_FINDING_SLICE_ENCODER_H_
#define NANHOUND_TRACER_FINDING_SLICE_ENCODER_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "proto/trace.pb.h"
#include "tracer/finding/slice_choice.h"

namespace nanhound {

struct EncodeOptions {
  bool save_tensors = true;
  int64_t budget = 0;  // A tensor that would exceed it counts as lost.
  // Inputs whose elements are known although their device is lost.
  absl::flat_hash_map<const Operand*, at::Tensor> rescued;
};

// The tensors go to `blobs`, contiguous and on the CPU. In the slice, blob n is
// (*blobs)[n - 1]. It needs the Tracer's lock, and waits for the device.
pb::Slice EncodeSlice(const SliceChoice& choice, const Op& origin,
                      const EncodeOptions& options,
                      std::vector<at::Tensor>* blobs);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_FINDING_SLICE_ENCODER_H_
