#include "tracer/instability/sample_losses.h"

#include <ATen/core/Reduction.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "proto/base/status_macros.h"

namespace nanhound {
namespace {

constexpr size_t kMostTerms = 4;
constexpr int kMostOpsSinceFlattening = 16;
// The loss of each element is held for a moment, when memory is at its fullest.
constexpr int64_t kMostElements = 1 << 22;
constexpr size_t kMostSamplesToName = 256;

double Sum(absl::Span<const double> values) {
  return absl::c_accumulate(values, 0.0);
}

// Those that are far above the rest, if they make most of the loss.
std::vector<int64_t> Outliers(std::vector<double> losses) {
  const double total = Sum(losses);
  std::vector<double> ranked = losses;
  absl::c_sort(ranked);
  const double least =
      std::max(10 * ranked[(ranked.size() - 1) / 2], ranked.back() / 5);
  std::vector<int64_t> rows;
  double theirs = 0;
  for (size_t row = 0; row < losses.size(); ++row) {
    if (losses[row] <= least) continue;
    rows.push_back(static_cast<int64_t>(row));
    theirs += losses[row];
  }
  return theirs >= total / 2 ? rows : std::vector<int64_t>();
}

// 0 if it has no dimension.
int64_t RowsOf(const torch::autograd::Edge& edge) {
  if (!edge.is_valid()) return 0;
  const auto& tensor = edge.function->input_metadata(edge.input_nr);
  if (tensor.is_nested_tensor() || tensor.shape_as_dim_vector().empty())
    return 0;
  return tensor.shape_as_dim_vector()[0].maybe_as_int().value_or(0);
}

// Whether autograd shows that its rows are those of a tensor with one for each
// sample, flattened. A mask or a concatenation may give as many, in no such
// order.
bool IsFlattened(const at::Tensor& tensor, int64_t samples) {
  const torch::autograd::Node* node = tensor.grad_fn().get();
  for (int i = 0; node != nullptr && i < kMostOpsSinceFlattening; ++i) {
    const auto& inputs = node->next_edges();
    const auto same = absl::c_find_if(inputs, [&](const auto& input) {
      return RowsOf(input) == tensor.size(0);
    });
    if (same == inputs.end()) {
      return inputs.size() == 1 && RowsOf(inputs[0]) == samples &&
             absl::StrContains(node->name(), "View");
    }
    node = same->function.get();
  }
  return false;
}

}  // namespace

bool SampleLosses::MayReduce(const OpTraits& op) {
  return op.reduction || op.info.row().reveals == Reveals::kTerms;
}

SampleLosses SampleLosses::Next() const {
  SampleLosses next;
  next.of_last_pass_ = batch_ ? batch_ : of_last_pass_;
  return next;
}

bool SampleLosses::LookForBatch(Arguments arguments, Tracer& tracer) {
  bool found = false;
  for (const at::Tensor& tensor : TensorsOf(arguments)) {
    if (tensor.requires_grad()) continue;
    const BatchView view = tracer.BatchOf(tensor);
    if (!view.samples) continue;
    found = true;
    if (batch_ && batch_ != view.samples) {
      has_several_batches_ |= batch_ != of_last_pass_;
      terms_.clear();
    }
    batch_ = view.samples;
    has_samples_first_ = view.has_samples_first;
  }
  return found;
}

void SampleLosses::AfterOp(const TracedCall& call, Arguments results,
                           Tracer& tracer) {
  const OpTraits& op = call.kind();
  if (op.info.may_write() || !call.arguments[0].isTensor() ||
      !call.arguments[0].toTensor().requires_grad() ||
      results[0].toTensor().dim() != 0) {
    return;
  }
  LookForBatch(call.arguments, tracer);
  if (!has_samples_first_ || batch_size() < 2 || terms_.size() == kMostTerms)
    return;
  const auto samples = static_cast<int64_t>(batch_size());
  at::Tensor losses = call.arguments[0].toTensor();
  if (!IsReadable(losses) || losses.dim() == 0 ||
      (losses.size(0) != samples && !IsFlattened(losses, samples)))
    return;
  // The second argument is the target, which has the shape of the losses.
  if (call.arguments[op.reduction ? 1 : 0].toTensor().numel() > kMostElements)
    return;
  if (op.reduction) {
    Stack stack(call.arguments.begin(), call.arguments.end());
    stack[*op.reduction] = int64_t{at::Reduction::None};
    op.info.Call(&stack);
    losses = stack[0].toTensor();
  }
  if (losses.numel() % samples != 0) return;
  terms_.push_back(
      losses.reshape({samples, -1}).sum(1, /*keepdim=*/false, at::kFloat));
}

absl::StatusOr<Culprits> SampleLosses::FindCulprits(const SampleLosses& usual,
                                                    Readings& readings) const {
  Culprits culprits;
  if (!batch_ || has_several_batches_) return culprits;
  // A penalty on the weights may look like a term, but it has not jumped.
  double most_growth = 2;
  for (size_t i = 0; i < std::min(terms_.size(), usual.terms_.size()); ++i) {
    std::vector<double> now;
    double before = 0;
    readings.Add(terms_[i].unbind(), [&](absl::Span<const double> values) {
      now.assign(values.begin(), values.end());
    });
    readings.Add(
        usual.terms_[i].unbind(),
        [&](absl::Span<const double> values) { before = Sum(values); });
    NANHOUND_RETURN_IF_ERROR(readings.Wait());
    if (std::isfinite(Sum(now)) && Sum(now) > most_growth * before) {
      most_growth = Sum(now) / before;
      culprits.rows = Outliers(now);
    }
  }
  culprits.few = !culprits.rows.empty();
  if (!culprits.few && batch_size() <= kMostSamplesToName) {
    culprits.rows.resize(batch_size());
    std::iota(culprits.rows.begin(), culprits.rows.end(), 0);
  }
  culprits.batch = batch_;
  return culprits;
}

}  // namespace nanhound
