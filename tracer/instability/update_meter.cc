#include "tracer/instability/update_meter.h"

#include <ATen/ops/_foreach_norm.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <utility>

#include "absl/container/flat_hash_map.h"

namespace nanhound {
namespace {

constexpr int64_t kElementsOfSample = 1024;

at::Tensor SampleOf(const at::Tensor& dense) {
  const int64_t count = std::min(dense.numel(), kElementsOfSample);
  // An even stride would meet the same few columns in every row.
  const int64_t stride = (dense.numel() / count - 1) | 1;
  return dense.as_strided({count}, {stride})
      .to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
}

bool IsLaidOutAs(const at::Tensor& tensor, const at::Tensor& parameter) {
  return IsReadable(tensor) && tensor.is_non_overlapping_and_dense() &&
         tensor.sizes() == parameter.sizes() &&
         tensor.strides() == parameter.strides() &&
         tensor.device() == parameter.device();
}

// One kernel serves many tensors only if they agree in device and dtype.
std::vector<at::Tensor> NormsOf(absl::Span<const at::Tensor> tensors) {
  std::vector<at::Tensor> norms;
  absl::flat_hash_map<std::pair<int, at::ScalarType>, std::vector<size_t>>
      groups;
  for (size_t i = 0; i < tensors.size(); ++i)
    groups[{SlotOf(tensors[i].device()), tensors[i].scalar_type()}].push_back(
        i);
  norms.resize(tensors.size());
  for (const auto& [kind, members] : groups) {
    std::vector<at::Tensor> group;
    for (const size_t i : members) group.push_back(tensors[i]);
    std::vector<at::Tensor> results = at::_foreach_norm(
        group, 2,
        kind.second == at::kHalf ? std::optional(at::kFloat) : std::nullopt);
    for (size_t i = 0; i < members.size(); ++i)
      norms[members[i]] = std::move(results[i]);
  }
  return norms;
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
  std::vector<at::Tensor> gradients;
  std::vector<std::string> owners;
  for (size_t i = 0; i < update.gradients.size(); ++i) {
    const at::Tensor& whole = update.gradients[i];
    at::Tensor gradient =
        whole.defined() && whole.is_sparse() ? whole._values() : whole;
    if (!IsReadable(gradient)) continue;
    gradients.push_back(std::move(gradient));
    if (!modules.empty()) owners.push_back(modules[i]);
  }
  if (gradients.empty()) return;
  std::vector<at::Tensor> norms = NormsOf(gradients);
  if (IsReadable(update.gradient_scale)) norms.push_back(update.gradient_scale);
  readings_->Add(norms, [=, count = gradients.size(),
                         history = history_](absl::Span<const double> values) {
    const double scale = values.size() > count ? values.back() : 1;
    double squares = 0;
    for (const double norm : values.first(count)) squares += norm * norm;
    if (for_total)
      history->Add(key, {context.step, std::sqrt(squares) / scale}, context);
    for (const auto& [module, sum] : SquaresByModule(owners, values)) {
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
  if (!has_total_ || !modules.empty())
    ReadGradients(update, total, context, !has_total_, modules);

  for (size_t i = 0; i < modules.size(); ++i) {
    const at::Tensor& parameter = update.parameters[i];
    if (!IsReadable(parameter) || !IsLaidOutAs(update.gradients[i], parameter))
      continue;
    at::Tensor gradients = SampleOf(update.gradients[i]);
    if (IsReadable(update.gradient_scale) &&
        update.gradient_scale.device() == gradients.device()) {
      gradients.div_(update.gradient_scale);
    }
    samples_.push_back({parameter, SampleOf(parameter), std::move(gradients),
                        std::move(modules[i])});
  }
}

void UpdateMeter::NoteSecondMoments(const SecondMoments& moments) {
  absl::flat_hash_map<const c10::TensorImpl*, const at::Tensor*> by_parameter;
  for (size_t i = 0; i < moments.parameters.size(); ++i)
    by_parameter[moments.parameters[i].unsafeGetTensorImpl()] =
        &moments.moments[i];
  std::vector<at::Tensor> ratios;
  std::vector<std::string> modules;
  for (const Sample& sample : samples_) {
    const auto found =
        by_parameter.find(sample.parameter.unsafeGetTensorImpl());
    if (found == by_parameter.end() ||
        !IsLaidOutAs(*found->second, sample.parameter)) {
      continue;
    }
    // Adam's usual eps, squared.
    ratios.push_back(sample.gradients.square()
                         .div_(SampleOf(*found->second).clamp_min_(1e-16))
                         .mean());
    modules.push_back(sample.module);
  }
  readings_->Add(ratios,
                 [modules, correction = moments.correction, history = history_,
                  step = step_](absl::Span<const double> values) {
                   for (size_t i = 0; i < modules.size(); ++i) {
                     history->Add({pb::Series::MOMENT_RATIO, 0, modules[i]},
                                  {step, values[i] * correction});
                   }
                 });
}

void UpdateMeter::AfterUpdate() {
  std::vector<at::Tensor> changes;
  std::vector<at::Tensor> weights;
  std::vector<std::string> modules;
  for (Sample& sample : std::exchange(samples_, {})) {
    // The optimizer may have given it other elements, or none.
    if (!IsLaidOutAs(sample.parameter, sample.parameter) ||
        sample.parameter.device() != sample.weights.device() ||
        std::min(sample.parameter.numel(), kElementsOfSample) !=
            sample.weights.numel()) {
      continue;
    }
    changes.push_back(SampleOf(sample.parameter).sub_(sample.weights));
    weights.push_back(std::move(sample.weights));
    modules.push_back(std::move(sample.module));
  }
  changes.insert(changes.end(), weights.begin(), weights.end());
  readings_->Add(NormsOf(changes), [modules, history = history_, step = step_](
                                       absl::Span<const double> values) {
    const auto changed = SquaresByModule(modules, values);
    const auto sizes = SquaresByModule(modules, values.subspan(modules.size()));
    for (size_t i = 0; i < changed.size(); ++i) {
      history->Add({pb::Series::UPDATE, 0, changed[i].first},
                   {step, std::sqrt(changed[i].second / sizes[i].second)});
    }
  });
}

}  // namespace nanhound
