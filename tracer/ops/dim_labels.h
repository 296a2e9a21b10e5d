// To run an op on a part of the batch, one must know which dimensions of its
// tensors go together: the rows of a matrix product's result go with the rows
// of its first argument. This gives each such set of dimensions a label, as
// einsum does, from the `separable` column of the table of ops. Thread-safe.
#ifndef NANHOUND_TRACER_OPS_DIM_LABELS_H_
#define NANHOUND_TRACER_OPS_DIM_LABELS_H_

#include <c10/core/ScalarType.h>
#include <c10/util/ArrayRef.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "tracer/ops/op_info.h"

namespace nanhound {

// One tensor of a call.
struct TensorShape {
  c10::IntArrayRef sizes;
  c10::ScalarType dtype = c10::kFloat;
  size_t slot = 0;    // Which argument, or which result.
  int position = -1;  // In a list.
  bool is_result = false;
};

// Of a dimension that the op needs whole, or that has only one element.
inline constexpr int kNoLabel = -1;

// The op may be given any range of a label, in every dimension that has it. A
// result with that label is then the same range of the whole result. A result
// without it is partial, like a sum over fewer samples.
struct DimLabels {
  std::vector<absl::InlinedVector<int, 6>> of_tensor;  // By dimension.
  // Every result is partial, as it depends on statistics of the batch.
  bool samples_interact = false;
};

// `arguments` are all of the op's, though the tensors among them are not read.
DimLabels LabelDims(const OpInfo& op, Arguments arguments,
                    absl::Span<const TensorShape> tensors);

// For an op that reads only some rows of its first argument.
struct Lookup {
  int64_t dim = 0;     // The dimension of the table that is indexed.
  size_t indices = 0;  // Which of `tensors` says the rows. It holds integers.
};
std::optional<Lookup> LookupOf(const OpInfo& op, Arguments arguments,
                               absl::Span<const TensorShape> tensors);

// Updates the arguments that spell out a shape, such as the `size` of zeros(),
// for a call on a part whose first result has `result_sizes`.
void ResizeArguments(const OpInfo& op, c10::IntArrayRef result_sizes,
                     Stack* arguments);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_OPS_DIM_LABELS_H_
