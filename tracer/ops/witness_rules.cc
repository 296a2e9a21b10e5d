#include "tracer/ops/witness_rules.h"

#include <ATen/core/Tensor.h>

#include "absl/strings/str_split.h"
#include "tracer/ops/word_set.h"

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

struct Rule {
  const char* stems;
  uint32_t arguments;
  bool (*applies)(Arguments) = nullptr;
};

// The forward convolution has no rule: some of cuDNN's fp16 kernels turn -inf
// into a finite number.
constexpr Rule kRules[] = {
    {"_to_copy clone cat stack neg abs sqrt log silu div sum mean cumsum "
     "_log_softmax native_layer_norm native_group_norm native_batch_norm "
     "cudnn_batch_norm _amp_foreach_non_finite_check_and_unscale",
     0b1},
    {"gelu_backward silu_backward tanh_backward sigmoid_backward "
     "_softmax_backward_data _log_softmax_backward_data slice_backward "
     "select_backward native_dropout_backward native_layer_norm_backward "
     "native_batch_norm_backward",
     0b1},
    {"copy cudnn_batch_norm_backward", 0b10},
    {"add sub rsub mul mm bmm lerp addcdiv", 0b11},
    {"addcmul", 0b111},
    {"addmm baddbmm", 0b111, BothTermsCount},
    {"pow", 0b1, HasPositiveExponent},
    {"native_dropout", 0b1, KeepsSomething},
    {"convolution_backward", 0b1, ConvolutionBackwardReadsAll},
};

}  // namespace

WitnessRule::WitnessRule(const OpInfo& op) {
  // These overloads differ in what they compute or in their arguments' order.
  if (op.Find("rounding_mode") || op.Find("out_dtype")) return;
  for (const Rule& rule : kRules) {
    if (!IsOneOf(op.stem(), rule.stems)) continue;
    arguments_ = rule.arguments;
    applies_ = rule.applies;
  }
}

std::vector<std::string> WitnessRule::Stems() {
  std::vector<std::string> stems;
  for (const Rule& rule : kRules) {
    for (absl::string_view stem : absl::StrSplit(rule.stems, ' ')) {
      stems.emplace_back(stem);
    }
  }
  return stems;
}

}  // namespace nanhound
