#include "tracer/ops/witness_rules.h"

#include <ATen/core/Tensor.h>

#include "absl/strings/match.h"

namespace nanhound {
namespace {

// A scalar of a 16-bit op is rounded first, so a tiny one counts as zero.
bool IsSurelyNonZero(const c10::IValue& value) {
  return (value.isDouble() || value.isInt()) &&
         std::abs(value.toScalar().toDouble()) > 1e-4;
}

// addmm(self, mat1, mat2, beta, alpha): BLAS skips a term whose factor is 0.
bool BothTermsCount(Arguments arguments) {
  return arguments.size() == 5 && IsSurelyNonZero(arguments[3]) &&
         IsSurelyNonZero(arguments[4]);
}

bool HasPositiveExponent(Arguments arguments) {
  return IsSurelyNonZero(arguments[1]) &&
         arguments[1].toScalar().toDouble() > 0;
}

bool KeepsSomething(Arguments arguments) { return arguments[1].toDouble() < 1; }

int64_t PerDim(const c10::IValue& list, size_t dim) {
  const auto items = list.toListRef();
  return items.empty() ? 0 : items[std::min(dim, items.size() - 1)].toInt();
}

// Requires that each window of the convolution holds a real pixel.
bool ConvolutionBackwardReadsAll(Arguments arguments) {
  const at::Tensor& weight = arguments[2].toTensor();
  const bool transposed = arguments[7].toBool();
  // Kernels may return a gradient that was not asked for, unwritten.
  if (transposed || !arguments[10].toListRef()[0].toBool()) return false;
  for (int64_t dim = 2; dim < weight.dim(); ++dim) {
    const int64_t padding = PerDim(arguments[5], dim - 2);
    const int64_t dilation = PerDim(arguments[6], dim - 2);
    if (padding >= weight.size(dim) || dilation != 1) return false;
  }
  return true;
}

using CallTest = bool (*)(Arguments);

CallTest TestOf(PassesWhen when) {
  switch (when) {
    case PassesWhen::kAlways:
      break;
    case PassesWhen::kBothTermsCount:
      return BothTermsCount;
    case PassesWhen::kExponentIsPositive:
      return HasPositiveExponent;
    case PassesWhen::kDropoutKeepsSome:
      return KeepsSomething;
    case PassesWhen::kEveryWindowHoldsAPixel:
      return ConvolutionBackwardReadsAll;
  }
  return nullptr;
}

}  // namespace

WitnessRule::WitnessRule(const OpInfo& op) {
  // These overloads differ in what they compute or in their arguments' order.
  if (op.Find("rounding_mode") || op.Find("out_dtype")) return;
  // Taken as a whole, its first output speaks only for the first position.
  if (absl::StartsWith(op.name(), "aten::_foreach_") && !op.is_foreach())
    return;
  arguments_ = op.row().passes_on;
  applies_ = TestOf(op.row().when);
}

std::vector<std::string> WitnessRule::Stems() {
  std::vector<std::string> stems;
  for (const OpRow& row : OpRows()) {
    if (row.passes_on != 0) stems.emplace_back(row.name);
  }
  return stems;
}

}  // namespace nanhound
