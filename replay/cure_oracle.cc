#include "replay/cure_oracle.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <utility>

#include "absl/algorithm/container.h"
#include "proto/base/status_macros.h"
#include "proto/slice.h"
#include "replay/measure.h"

namespace nanhound::replay {
namespace {

constexpr double kMostGrowthOfSink = 16;

// Counts that are on their way from the device, in the order they were queued.
class PendingCounts {
 public:
  explicit PendingCounts(c10::Device device) : device_(device) {}

  // Queues a count for each float tensor of `inputs`, which `op` reads.
  void Add(const pb::Op& op, const std::vector<at::Tensor>& inputs) {
    const std::vector<TensorArgument> arguments = TensorArguments(op);
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!IsFloatOrComplex(inputs[i])) continue;
      // Adding a score to a mask of the lowest finite value overflows, and
      // means no harm. So -Inf is a fault only where it was the recorded fault.
      const pb::Census& census = arguments[i].tensor->census();
      const bool is_fault = op.on_chain() && census.nan() == 0;
      counts_.push_back(CountSound(inputs[i], !is_fault));
    }
  }

  std::vector<int64_t> Take() {
    if (counts_.empty()) return {};
    for (at::Tensor& count : counts_) count = count.to(device_);
    const at::Tensor all = at::stack(std::exchange(counts_, {})).cpu();
    const int64_t* first = all.const_data_ptr<int64_t>();
    return {first, first + all.numel()};
  }

 private:
  c10::Device device_;
  std::vector<at::Tensor> counts_;
};

// The first op of the optimizer step that the origin is in; else 0.
int StartOfUpdate(const pb::Slice& slice) {
  int after = OriginIndex(slice) + 1;
  while (after > 0 && slice.ops(after - 1).site().phase() == pb::OPTIMIZER) {
    --after;
  }
  return after > OriginIndex(slice) ? 0 : after;
}

}  // namespace

absl::StatusOr<CureOracle> CureOracle::Create(LoadedSlice& loaded) {
  CureOracle exact(loaded, 0);
  NANHOUND_RETURN_IF_ERROR(exact.StudyReference());
  NANHOUND_RETURN_IF_ERROR(exact.FindFault());
  CureOracle update(loaded, StartOfUpdate(loaded.slice()));
  if (update.first_ == 0 || !update.StudyReference().ok() ||
      !update.CanStandInFor(exact)) {
    return exact;
  }
  update.fault_ = exact.fault_;
  return update;
}

bool CureOracle::CanStandInFor(const CureOracle& exact) const {
  for (size_t i = 0; i < gradients_.size(); ++i) {
    const Stats stats = Measure(gradients_[i], exact.gradients_[i]);
    if (stats.non_finite() > 0 || !(stats.relative_error <= kTolerance)) {
      return false;
    }
  }
  // The optimizer's state may have been rounded earlier, as when it was loaded.
  // The update is then finite in fp32, but absurd.
  return absl::c_equal(sinks_, exact.sinks_,
                       [](const at::Tensor& sink, const at::Tensor& wanted) {
                         const Stats stats = Measure(sink);
                         return stats.non_finite() == 0 &&
                                stats.max_abs <=
                                    kMostGrowthOfSink * Measure(wanted).max_abs;
                       });
}

absl::Status CureOracle::StudyReference() {
  const pb::Slice& slice = loaded_.slice();
  Execution run(loaded_, PrecisionPlan::PromotedFrom(first_, slice.ops_size()));
  const int update = StartOfUpdate(slice);
  PendingCounts counts(loaded_.device());
  sinks_.resize(slice.sinks_size());
  for (int op = 0; op < slice.ops_size(); ++op) {
    NANHOUND_RETURN_IF_ERROR(run.Prepare());
    const std::vector<at::Tensor> inputs = run.Inputs();
    counts.Add(slice.ops(op), inputs);
    if (op == OriginIndex(slice)) {
      for (const at::Tensor& input : inputs) {
        origin_inputs_.push_back(IsFloatOrComplex(input) ? input.clone()
                                                         : at::Tensor());
      }
    }
    NANHOUND_RETURN_IF_ERROR(run.Run());
    if (run.failure()) {
      return AboutOp(slice, op, absl::AbortedError("it raises in fp32"));
    }
    for (int i = 0; op + 1 == update && i < slice.ops(op).outputs_size(); ++i) {
      const at::Tensor output = run.Widened(i);
      if (IsFloatOrComplex(output)) gradients_.push_back(output.clone());
    }
    for (int i = 0; i < slice.sinks_size(); ++i) {
      if (std::cmp_not_equal(slice.sinks(i).op(), op)) continue;
      sinks_[i] =
          run.Widened(static_cast<int>(slice.sinks(i).output())).clone();
    }
  }
  sound_ = counts.Take();
  return absl::OkStatus();
}

absl::Status CureOracle::FindFault() {
  const int origin = OriginIndex(loaded_.slice());
  const pb::Op& op = OriginOf(loaded_.slice());
  if (!loaded_.info(origin).is_pointwise() || op.outputs_size() != 1) {
    return absl::OkStatus();
  }
  Execution run(loaded_, {});
  for (int i = 0; i <= origin; ++i) {
    NANHOUND_RETURN_IF_ERROR(run.Prepare());
    NANHOUND_RETURN_IF_ERROR(run.Run());
    if (run.failure()) return absl::OkStatus();
  }
  const at::Tensor output = run.Visible(0);
  if (output.is_floating_point())
    fault_ = RealParts(output).isfinite().logical_not();
  return absl::OkStatus();
}

double CureOracle::InputError(const std::vector<at::Tensor>& inputs) const {
  double worst = 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const at::Tensor& reference = origin_inputs_[i];
    if (!reference.defined()) continue;
    const bool elementwise =
        fault_.defined() && !reference.is_complex() &&
        at::is_expandable_to(reference.sizes(), fault_.sizes());
    worst = std::max(
        worst, elementwise ? MeanRelativeError(RealParts(inputs[i]),
                                               RealParts(reference), fault_)
                           : Measure(inputs[i], reference).relative_error);
  }
  return worst;
}

bool CureOracle::SinksAgree(int op, Execution& run) const {
  const pb::Slice& slice = loaded_.slice();
  for (int i = 0; i < slice.sinks_size(); ++i) {
    if (std::cmp_not_equal(slice.sinks(i).op(), op)) continue;
    const Stats stats = Measure(
        run.Widened(static_cast<int>(slice.sinks(i).output())), sinks_[i]);
    if (stats.non_finite() > Measure(sinks_[i]).non_finite() ||
        !(stats.relative_error <= kTolerance)) {
      return false;
    }
  }
  return true;
}

absl::StatusOr<Trial> CureOracle::Try(const PrecisionPlan& plan) const {
  const pb::Slice& slice = loaded_.slice();
  const int origin = OriginIndex(slice);
  Execution run(loaded_, plan);
  PendingCounts counts(loaded_.device());
  auto expected = sound_.begin();
  Trial trial;
  // Reading the counts waits for the device, so it is done at doubling
  // distances from the origin: most plans that fail do so soon after it.
  int next_look = origin + 1;
  for (int op = 0; op < slice.ops_size(); ++op) {
    NANHOUND_RETURN_IF_ERROR(run.Prepare());
    const std::vector<at::Tensor> inputs = run.Inputs();
    counts.Add(slice.ops(op), inputs);
    if (op == origin) trial.input_error = InputError(inputs);
    if (op == next_look || op + 1 == slice.ops_size()) {
      for (const int64_t count : counts.Take()) {
        if (count < *expected++) return trial;
      }
      next_look += op - origin;
    }
    NANHOUND_RETURN_IF_ERROR(run.Run());
    if (run.failure() || !SinksAgree(op, run)) return trial;
  }
  trial.cures = true;
  return trial;
}

}  // namespace nanhound::replay
