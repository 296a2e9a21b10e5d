#include "replay/error_profile.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <string>
#include <utility>

namespace nanhound::replay {
namespace {

constexpr int64_t kElementsOfProfile = 256;
constexpr int64_t kElementsOfCompiledResult = 16384;
constexpr int kMostOpsOfProfile = 400;
// Below this, an error is no more than fp32's own.
constexpr double kLeastNoise = 1e-7;

// Empty if the reference is 0, or is a mask.
std::optional<double> ErrorOfSample(const at::Tensor& sample,
                                    const at::Tensor& reference) {
  const at::Tensor truth = reference.nan_to_num(0, 0, 0);
  const double error =
      sample.nan_to_num(0, 0, 0).sub(truth).norm().item<double>() /
      truth.norm().item<double>();
  return std::isfinite(error) ? std::optional(error) : std::nullopt;
}

// Undefined unless it is a dense tensor of floats.
at::Tensor SampleOf(Execution& execution, const at::Tensor& result,
                    int64_t most) {
  if (!result.is_floating_point() || result.numel() == 0 ||
      !result.is_non_overlapping_and_dense()) {
    return {};
  }
  const int64_t count = std::min(result.numel(), most);
  // An even stride would meet the same few columns in every row.
  const int64_t stride = (result.numel() / count - 1) | 1;
  return execution.Widen(result.as_strided({count}, {stride}))
      .to(at::kDouble, /*non_blocking=*/false, /*copy=*/true);
}

}  // namespace

ErrorProfile::ErrorProfile(const pb::Slice& slice)
    : slice_(slice),
      samples_(slice.ops_size()),
      subject_samples_(slice.subjects_size()) {
  for (int i = 0; i < slice.subjects_size(); ++i) {
    const pb::Slice::Subject& subject = slice.subjects(i);
    if (subject.type() == pb::Slice::Subject::COMPILED_RESULT &&
        subject.has_op()) {
      compiled_results_.emplace(subject.op(), i);
    }
  }
}

void ErrorProfile::Add(Run run, Execution& execution, int index) {
  if (slice_.ops(index).outputs().empty()) return;
  samples_[index][run] =
      SampleOf(execution, execution.Visible(0), kElementsOfProfile);
  for (auto [it, end] = compiled_results_.equal_range(index); it != end; ++it) {
    subject_samples_[it->second][run] = SampleOf(
        execution,
        execution.Read(slice_.subjects(it->second).tensor()).contiguous(),
        kElementsOfCompiledResult);
  }
}

std::optional<double> ErrorProfile::NoiseOf(int subject) const {
  const auto& [recorded, reference, perturbed] = subject_samples_[subject];
  if (!recorded.defined() || !reference.defined() || !perturbed.defined())
    return std::nullopt;
  return std::max(ErrorOfSample(recorded, reference),
                  ErrorOfSample(perturbed, reference));
}

std::vector<pb::Comparison::OpError> ErrorProfile::Errors() const {
  const int stretch = slice_.ops_size() / kMostOpsOfProfile + 1;
  const auto excess = [](const pb::Comparison::OpError& op) {
    return op.error() / std::max(op.noise(), kLeastNoise);
  };
  std::vector<pb::Comparison::OpError> errors;
  // A slice has a line's text only where that line first ran.
  std::map<std::pair<std::string, int>, std::string> texts;
  for (int index = 0; index < slice_.ops_size(); ++index) {
    pb::Comparison::OpError op;
    pb::Site& site = *op.mutable_site() = slice_.ops(index).site();
    for (pb::Frame* frame : {site.mutable_frame(), site.mutable_source()}) {
      std::string& text = texts[{frame->file(), frame->line()}];
      if (text.empty()) text = frame->text();
      frame->set_text(text);
    }
    const auto& [recorded, reference, perturbed] = samples_[index];
    if (!recorded.defined() || !reference.defined() || !perturbed.defined())
      continue;
    const std::optional<double> error = ErrorOfSample(recorded, reference);
    if (!error) continue;
    op.set_op(index);
    op.set_error(*error);
    op.set_noise(ErrorOfSample(perturbed, reference).value_or(0));
    if (errors.empty() ||
        static_cast<int>(errors.back().op()) / stretch != index / stretch) {
      errors.push_back(std::move(op));
    } else if (excess(op) > excess(errors.back())) {
      errors.back() = std::move(op);
    }
  }
  return errors;
}

}  // namespace nanhound::replay
