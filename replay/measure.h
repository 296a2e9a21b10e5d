// Counts and errors of tensors, worked out on the tensors' own device. Every
// function may throw.
#ifndef NANHOUND_REPLAY_MEASURE_H_
#define NANHOUND_REPLAY_MEASURE_H_

#include <ATen/core/Tensor.h>

#include "replay/results.h"

namespace nanhound::replay {

bool IsFloatOrComplex(const at::Tensor& tensor);

// In a dtype that every comparison supports, with a complex tensor's parts as a
// further dimension.
at::Tensor RealParts(const at::Tensor& tensor);

// Adds up the statistics of several tensors. Waits for the device.
class Meter {
 public:
  // `reference` is the same tensor in the fp32 run, or undefined.
  void Add(const at::Tensor& value, const at::Tensor& reference);
  const Stats& stats() const { return stats_; }

 private:
  void AddPiece(const at::Tensor& value, const at::Tensor& reference);

  Stats stats_;
  double error_norm_ = 0;
  double reference_norm_ = 0;
};

Stats Measure(const at::Tensor& value, const at::Tensor& reference = {});

// How many elements are finite, or else -Inf if `allow_negative_infinity`, as a
// tensor. It does not wait for the device.
at::Tensor CountSound(const at::Tensor& tensor, bool allow_negative_infinity);

// The mean of the elements' relative errors where `mask` is set, each capped at
// 1, so that small elements count as much as large ones.
double MeanRelativeError(const at::Tensor& value, const at::Tensor& reference,
                         const at::Tensor& mask);

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_MEASURE_H_
