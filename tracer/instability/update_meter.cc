#include "tracer/instability/update_meter.h"

#include <ATen/ops/cat.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <memory>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/fixed_array.h"
#include "absl/container/flat_hash_map.h"

namespace nanhound {
namespace {

constexpr int64_t kElementsOfSample = 1024;

int64_t SampledElements(const at::Tensor& tensor) {
  return std::min(tensor.numel(), kElementsOfSample);
}

// A row for each of the dense tensors, padded with zeros.
at::Tensor SamplesOf(absl::Span<const at::Tensor> tensors) {
  const at::Tensor zeros = tensors[0].new_zeros({kElementsOfSample});
  std::vector<at::Tensor> parts;
  for (const at::Tensor& dense : tensors) {
    const int64_t count = SampledElements(dense);
    // An even stride would meet the same few columns in every row.
    parts.push_back(
        dense.as_strided({count}, {(dense.numel() / count - 1) | 1}));
    if (count < kElementsOfSample)
      parts.push_back(zeros.as_strided({kElementsOfSample - count}, {1}));
  }
  return at::cat(parts).to(at::kFloat).view({-1, kElementsOfSample});
}

bool IsLaidOutAs(const at::Tensor& tensor, const at::Tensor& parameter) {
  return IsReadable(tensor) && tensor.is_non_overlapping_and_dense() &&
         tensor.sizes() == parameter.sizes() &&
         tensor.strides() == parameter.strides() &&
         tensor.device() == parameter.device();
}

// The sum of the squares of each module's values, in the order of the modules.
std::vector<std::pair<std::string, double>> SquaresByModule(
    const std::vector<std::string>& modules, absl::Span<const double> values) {
  std::vector<std::pair<std::string, double>> sums;
  std::map<std::string, size_t> places;
  for (size_t i = 0; i < modules.size(); ++i) {
    const auto [place, added] = places.try_emplace(modules[i], sums.size());
    if (added) sums.emplace_back(modules[i], 0);
    sums[place->second].second += values[i] * values[i];
  }
  return sums;
}

std::optional<double> NormFromScan(const Update& update, size_t gradient) {
  return gradient < update.gradient_norms.size()
             ? update.gradient_norms[gradient]
             : std::nullopt;
}

using Counted = absl::FixedArray<bool, 32>;

// A sparse gradient may repeat rows, so its values do not give its norm. They
// count towards the total only if there is nothing else.
Counted CountedGradients(const Update& update) {
  Counted counts(update.gradients.size());
  for (size_t i = 0; i < counts.size(); ++i)
    counts[i] = !update.gradients[i].is_sparse();
  if (!absl::c_linear_search(counts, true)) counts.fill(true);
  return counts;
}

// Of all gradients, if the session's scans have left nothing to read.
std::optional<double> KnownNorm(const Update& update) {
  const Counted counts = CountedGradients(update);
  if (counts.empty() || update.gradient_scale.defined()) return std::nullopt;
  double squares = 0;
  for (size_t i = 0; i < counts.size(); ++i) {
    if (!counts[i]) continue;
    const std::optional<double> norm = NormFromScan(update, i);
    if (!norm) return std::nullopt;
    squares += *norm * *norm;
  }
  return std::sqrt(squares);
}

}  // namespace

void UpdateMeter::NoteNormBeforeClipping(const at::Tensor& norm) {
  if (IsReadable(norm) && norm.numel() == 1) norm_before_clipping_ = norm;
}

void UpdateMeter::NoteLoss() {
  norm_before_clipping_.reset();
  has_total_ = false;
}

void UpdateMeter::ReadRate(const Update& update, const SeriesKey& key,
                           const OpContext& context) {
  const auto add = [key, context, history = history_](double rate) {
    history->Add(key, {context.step, rate}, context);
  };
  if (!IsReadable(update.rate_tensor)) return add(update.rate);
  readings_->Add({update.rate_tensor},
                 [add](absl::Span<const double> values) { add(values[0]); });
}

void UpdateMeter::ReadGradients(const Update& update, const SeriesKey& key,
                                const OpContext& context, bool for_total,
                                const std::vector<std::string>& modules) {
  const Counted counts = CountedGradients(update);
  std::vector<double> known;
  std::vector<size_t> places;  // Of the rest.
  std::vector<at::Tensor> unknown;
  for (size_t i = 0; i < update.gradients.size(); ++i) {
    const std::optional<double> norm = NormFromScan(update, i);
    known.push_back(norm.value_or(0));
    if (!norm && (counts[i] || !modules.empty())) places.push_back(i);
  }
  if (known.empty()) return;
  // Copying references to them all would be slow.
  absl::Span<const at::Tensor> to_read = update.gradients;
  if (places.size() < known.size()) {
    for (const size_t i : places) unknown.push_back(update.gradients[i]);
    to_read = unknown;
  }
  const auto norms = std::make_shared<std::vector<double>>(std::move(known));
  if (!places.empty()) {
    readings_->AddNorms(to_read,
                        [norms, places](absl::Span<const double> read) {
                          for (size_t i = 0; i < read.size(); ++i)
                            (*norms)[places[i]] = read[i];
                        });
  }
  const size_t scales = IsReadable(update.gradient_scale) ? 1 : 0;
  readings_->Add({&update.gradient_scale, scales}, [=, history = history_](
                                                       absl::Span<const double>
                                                           read) {
    const double scale = read.empty() ? 1 : read[0];
    double squares = 0;
    for (size_t i = 0; i < norms->size(); ++i)
      squares += counts[i] ? (*norms)[i] * (*norms)[i] : 0;
    if (for_total)
      history->Add(key, {context.step, std::sqrt(squares) / scale}, context);
    for (const auto& [module, sum] : SquaresByModule(modules, *norms)) {
      history->Add({pb::Series::GRADIENT, 0, module},
                   {context.step, std::sqrt(sum) / scale});
    }
  });
}

void UpdateMeter::BeforeUpdate(const Update& update, uint32_t optimizer,
                               const OpContext& context,
                               std::vector<std::string> modules) {
  samples_.clear();
  step_ = context.step;
  ReadRate(update, {pb::Series::LEARNING_RATE, optimizer}, context);
  if (update.guard == Update::Guard::kSkipped) return;
  const SeriesKey total{pb::Series::GRADIENT_NORM, optimizer};
  if (norm_before_clipping_.defined()) {
    has_total_ = true;
    readings_->Add({std::exchange(norm_before_clipping_, {})},
                   [=, history = history_](absl::Span<const double> values) {
                     history->Add(total, {context.step, values[0]}, context);
                   });
  }
  if (modules.empty()) {
    if (has_total_) return;
    if (const std::optional<double> norm = KnownNorm(update))
      return history_->Add(total, {context.step, *norm}, context);
  }
  ReadGradients(update, total, context, !has_total_, modules);
  TakeSamples(update, std::move(modules));
}

void UpdateMeter::TakeSamples(const Update& update,
                              std::vector<std::string> modules) {
  std::map<int, std::vector<size_t>> by_device;
  for (size_t i = 0; i < modules.size(); ++i) {
    const at::Tensor& parameter = update.parameters[i];
    if (IsReadable(parameter) && IsLaidOutAs(update.gradients[i], parameter))
      by_device[SlotOf(parameter.device())].push_back(i);
  }
  for (const auto& [device, members] : by_device) {
    Samples samples;
    std::vector<at::Tensor> gradients;
    for (const size_t i : members) {
      samples.parameters.push_back(update.parameters[i]);
      samples.elements.push_back(update.parameters[i].numel());
      samples.modules.push_back(std::move(modules[i]));
      gradients.push_back(update.gradients[i]);
    }
    samples.weights = SamplesOf(samples.parameters);
    samples.gradients = SamplesOf(gradients);
    if (IsReadable(update.gradient_scale) &&
        update.gradient_scale.device() == samples.gradients.device()) {
      samples.gradients.div_(update.gradient_scale);
    }
    samples_.push_back(std::move(samples));
  }
}

void UpdateMeter::NoteSecondMoments(const SecondMoments& moments) {
  absl::flat_hash_map<const c10::TensorImpl*, const at::Tensor*> by_parameter;
  for (size_t i = 0; i < moments.parameters.size(); ++i)
    by_parameter[moments.parameters[i].unsafeGetTensorImpl()] =
        &moments.moments[i];
  for (const Samples& samples : samples_) {
    std::vector<at::Tensor> gradients;
    std::vector<at::Tensor> means;
    std::vector<std::pair<std::string, double>> factors;  // With the module.
    for (size_t i = 0; i < samples.parameters.size(); ++i) {
      const at::Tensor& parameter = samples.parameters[i];
      const auto found = by_parameter.find(parameter.unsafeGetTensorImpl());
      if (found == by_parameter.end() ||
          !IsLaidOutAs(*found->second, parameter) ||
          parameter.device() != samples.gradients.device()) {
        continue;
      }
      gradients.push_back(samples.gradients[i]);
      means.push_back(*found->second);
      factors.emplace_back(samples.modules[i],
                           moments.correction / SampledElements(parameter));
    }
    if (means.empty()) continue;
    // Adam's usual eps, squared.
    const at::Tensor ratios =
        SamplesOf(means).clamp_min_(1e-16).rsqrt_().mul_(SamplesOf(gradients));
    readings_->AddNorms(
        ratios.unbind(), [factors, history = history_,
                          step = step_](absl::Span<const double> norms) {
          for (size_t i = 0; i < factors.size(); ++i) {
            history->Add({pb::Series::MOMENT_RATIO, 0, factors[i].first},
                         {step, norms[i] * norms[i] * factors[i].second});
          }
        });
  }
}

void UpdateMeter::AfterUpdate() {
  std::vector<at::Tensor> changes;
  std::vector<at::Tensor> weights;
  std::vector<std::string> modules;
  for (Samples& samples : std::exchange(samples_, {})) {
    std::vector<at::Tensor> before;
    std::vector<at::Tensor> after;
    for (size_t i = 0; i < samples.parameters.size(); ++i) {
      const at::Tensor& parameter = samples.parameters[i];
      // The optimizer may have given it other elements, or none.
      if (!IsLaidOutAs(parameter, parameter) ||
          parameter.device() != samples.weights.device() ||
          parameter.numel() != samples.elements[i]) {
        continue;
      }
      before.push_back(samples.weights[i]);
      after.push_back(parameter);
      modules.push_back(std::move(samples.modules[i]));
    }
    if (after.empty()) continue;
    for (at::Tensor& row : SamplesOf(after).sub_(SamplesOf(before)).unbind())
      changes.push_back(std::move(row));
    weights.insert(weights.end(), before.begin(), before.end());
  }
  if (changes.empty()) return;
  changes.insert(changes.end(), weights.begin(), weights.end());
  readings_->AddNorms(changes, [modules, history = history_,
                                step = step_](absl::Span<const double> values) {
    const auto changed = SquaresByModule(modules, values);
    const auto sizes = SquaresByModule(modules, values.subspan(modules.size()));
    for (size_t i = 0; i < changed.size(); ++i) {
      history->Add({pb::Series::UPDATE, 0, changed[i].first},
                   {step, std::sqrt(changed[i].second / sizes[i].second)});
    }
  });
}

}  // namespace nanhound
