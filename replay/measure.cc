#include "replay/measure.h"

#include <ATen/ops/view_as_real.h>

#include <algorithm>
#include <cmath>
#include <limits>

namespace nanhound::replay {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
// Bounds the fp64 temporaries.
constexpr int64_t kPieceElements = int64_t{1} << 24;

int64_t Count(const at::Tensor& mask) { return mask.sum().item().toLong(); }

}  // namespace

bool IsFloatOrComplex(const at::Tensor& tensor) {
  return tensor.defined() &&
         (tensor.is_floating_point() || tensor.is_complex());
}

at::Tensor RealParts(const at::Tensor& tensor) {
  if (tensor.is_complex()) return at::view_as_real(tensor.resolve_conj());
  return tensor.element_size() == 1 ? tensor.to(at::kFloat) : tensor;
}

void Meter::Add(const at::Tensor& value, const at::Tensor& reference) {
  if (!IsFloatOrComplex(value)) return;
  const at::Tensor values = RealParts(value).reshape(-1);
  const at::Tensor references =
      reference.defined() ? RealParts(reference).reshape(-1) : at::Tensor();
  for (int64_t at = 0; at < values.numel(); at += kPieceElements) {
    const auto piece = [&](const at::Tensor& all) {
      return all.defined()
                 ? all.slice(0, at, at + kPieceElements).to(at::kDouble)
                 : all;
    };
    AddPiece(piece(values), piece(references));
  }
  stats_.relative_error = error_norm_ == 0 ? 0 : error_norm_ / reference_norm_;
}

void Meter::AddPiece(const at::Tensor& value, const at::Tensor& reference) {
  const at::Tensor magnitude = value.abs();
  const at::Tensor finite = magnitude.lt(kInfinity);
  if (Count(finite) != value.numel()) {
    stats_.nan += Count(value.isnan());
    stats_.pos_inf += Count(value.eq(kInfinity));
    stats_.neg_inf += Count(value.eq(-kInfinity));
  }
  stats_.max_abs = std::max(stats_.max_abs,
                            magnitude.where(finite, 0).max().item().toDouble());
  if (!reference.defined()) return;
  const at::Tensor both = reference.abs().lt(kInfinity).logical_and_(finite);
  const auto norm = [&](const at::Tensor& tensor) {
    return tensor.where(both, 0).norm().item().toDouble();
  };
  error_norm_ = std::hypot(error_norm_, norm(value.sub(reference)));
  reference_norm_ = std::hypot(reference_norm_, norm(reference));
  stats_.flushed_to_zero +=
      Count(value.eq(0).logical_and_(reference.ne(0)).logical_and_(both));
}

Stats Measure(const at::Tensor& value, const at::Tensor& reference) {
  Meter meter;
  meter.Add(value, reference);
  return meter.stats();
}

at::Tensor CountSound(const at::Tensor& tensor, bool allow_negative_infinity) {
  const at::Tensor parts = RealParts(tensor);
  return (allow_negative_infinity ? parts : parts.abs())
      .lt(kInfinity)
      .count_nonzero();
}

double MeanRelativeError(const at::Tensor& value, const at::Tensor& reference,
                         const at::Tensor& mask) {
  const auto chosen = [&](const at::Tensor& tensor) {
    return tensor.to(mask.device()).masked_select(mask).to(at::kDouble);
  };
  const at::Tensor got = chosen(value);
  const at::Tensor wanted = chosen(reference);
  if (got.numel() == 0) return 0;
  return got.sub(wanted)
      .div(wanted)
      .abs()
      .nan_to_num(1)
      .clamp_max(1)
      .where(got.ne(wanted), 0)
      .mean()
      .item()
      .toDouble();
}

}  // namespace nanhound::replay
