// Which ops assert on the device, and on what. A failed assert destroys the
// CUDA context, so the tracer and replay both look before such an op runs.
#ifndef NANHOUND_TRACER_OPS_INDEX_BOUNDS_H_
#define NANHOUND_TRACER_OPS_INDEX_BOUNDS_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "tracer/ops/op_info.h"

namespace nanhound {

enum class Asserts {
  kNever,
  kOnIndices,  // IndexBoundsOf() says when.
  kOnValues,   // On floats, such as probabilities: a NaN is enough.
  kPerhaps,    // On something else, or it is another library's op.
};

Asserts HowItAsserts(const OpInfo& op);

// Each element of `indices` must be in [low, high), or be `ignored`.
struct IndexBounds {
  size_t argument = 0;
  at::Tensor indices;  // int32 or int64, and not empty.
  int64_t low = 0;
  int64_t high = 0;
  std::optional<int64_t> ignored;
  // The dimension of the table that it indexes; none if the table is flattened.
  std::optional<int64_t> dim;
};

// For an op whose row has an Indexing. A mask or an empty index gives no
// bounds. Nor do arguments that the op will refuse, such as a dimension out of
// range.
std::vector<IndexBounds> IndexBoundsOf(const OpInfo& op, Arguments arguments);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_OPS_INDEX_BOUNDS_H_
