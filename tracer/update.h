#ifndef NANHOUND_TRACER_UPDATE_H_
#define NANHOUND_TRACER_UPDATE_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "absl/types/span.h"
#include "tracer/site/op_context.h"

namespace nanhound {

// An optimizer's step that is about to begin. The values of the enum are those
// of the Python package.
struct Update {
  enum class Guard {
    kNone = 0,     // It uses the gradients as they are, as torch's all do.
    kUnknown = 1,  // It may clean them, or refuse to step.
    kScaler = 2,   // A GradScaler sees to it that only finite ones are used.
    kSkipped = 3,  // That GradScaler has found that they are not.
  };

  // In parallel. Only the parameters that have a gradient.
  absl::Span<const at::Tensor> parameters;
  absl::Span<const at::Tensor> gradients;
  // Those of the other optimizers, which the same backward pass may have made.
  absl::Span<const at::Tensor> other_gradients;
  Guard guard = Guard::kNone;
  bool first = false;      // Of this optimizer.
  bool odd = false;        // It has a setting that could make a NaN.
  uint64_t optimizer = 0;  // The same for all that have the same parameters.
  // The highest learning rate: the tensor if it is defined. NaN if unknown.
  double rate = std::numeric_limits<double>::quiet_NaN();
  at::Tensor rate_tensor;
  // What a fused optimizer has yet to divide the gradients by, if anything.
  at::Tensor gradient_scale;
  // It has one of torch's own steps, which do nothing to the gradients first.
  bool uses_gradients = true;
  OpContext context;  // Of the call of the step.
  // A session that scans the gradients leaves here the norms that it got.
  std::vector<std::optional<double>> gradient_norms;
};

int64_t BytesOfParameters(const Update& update);

// Whether one of torch's optimizers could make a non-finite value in this step,
// from finite weights and state.
bool CouldMakeFault(const Update& update, double largest_gradient);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_UPDATE_H_
