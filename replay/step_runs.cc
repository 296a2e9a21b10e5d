#include "replay/step_runs.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/linalg_vector_norm.h>

#include <cmath>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "proto/base/status_macros.h"
#include "proto/slice.h"
#include "replay/measure.h"
#include "tracer/ops/argument_codec.h"

namespace nanhound::replay {
namespace {

using Subject = pb::Slice::Subject;

// A weight loses its update if its elements that stay as they are would have
// had more than this share of the update's squared norm.
constexpr double kMostUpdateLost = 0.5;

double SquaredNorm(const at::Tensor& tensor) {
  return std::pow(
      at::linalg_vector_norm(tensor, 2, std::nullopt, false, at::kDouble)
          .item<double>(),
      2);
}

StepMeasure MeasureOf(const Subject& subject) {
  switch (subject.type()) {
    case Subject::GRADIENT:
      return kGradients;
    case Subject::OUTPUT:
      return kOutputs;
    case Subject::WEIGHT:
      return kUpdates;
    default:
      return kLoss;
  }
}

}  // namespace

std::string LineKey(const pb::Site& site) {
  return absl::StrCat(site.op(), "|", site.phase(), "|", site.frame().file(),
                      ":", site.frame().line());
}

StepRuns::StepRuns(LoadedSlice& loaded)
    : loaded_(loaded),
      profile_(loaded.slice()),
      loads_(loaded.slice().ops_size()),
      finishes_(loaded.slice().ops_size()),
      current_(loaded.slice().subjects_size()),
      loses_update_(current_.size()) {
  for (int i = 0; i < loaded.slice().subjects_size(); ++i) {
    const Subject& subject = loaded.slice().subjects(i);
    if (subject.type() == Subject::WEIGHT)
      loads_[loaded.extent(subject.tensor().storage()).first_op].push_back(i);
    if (subject.has_op()) finishes_[subject.op()].push_back(i);
  }
}

void StepRuns::Pin(Execution& execution, int index) {
  const pb::Op& op = loaded_.slice().ops(index);
  // One that reads floats, such as dropout, draws the same from the same state.
  const bool only_draws =
      !op.generator_state().empty() &&
      absl::c_none_of(op.arguments(), [&](const pb::Argument& argument) {
        return argument.has_tensor() &&
               (argument.name() != "self" || !loaded_.info(index).may_write());
      });
  for (int i = 0; i < op.outputs_size(); ++i) {
    const at::Tensor output = StoredElements(execution.Visible(i));
    // Bytes may be a workspace, which has to go with the floats.
    if (!only_draws && (IsFloatOrComplex(output) ||
                        (i > 0 && output.scalar_type() == at::kByte)))
      continue;
    const auto [entry, added] = pinned_.try_emplace({index, i});
    added ? entry->second = output.clone() : output.copy_(entry->second);
  }
}

absl::Status StepRuns::Step(Execution& execution, int index,
                            double perturbation) {
  const pb::Slice& slice = loaded_.slice();
  NANHOUND_RETURN_IF_ERROR(execution.Prepare());
  for (const int i : loads_[index]) {
    const pb::Tensor& weight = slice.subjects(i).tensor();
    if (perturbation > 0) {
      const at::Tensor exact = execution.Read(weight);
      // Equal weights, as of a model and its frozen copy, round alike.
      ResetGenerator(exact.device(), "");
      execution.Write(weight, at::empty_like(exact)
                                  .uniform_(1 - perturbation, 1 + perturbation)
                                  .mul_(exact));
    }
    if (slice.subjects(i).has_op())
      current_[i] = execution.Read(weight).clone();
  }
  NANHOUND_RETURN_IF_ERROR(execution.Run());
  if (const std::optional<OpFailure>& failure = execution.failure()) {
    return AboutOp(slice, index, absl::AbortedError(failure->message));
  }
  Pin(execution, index);
  for (const int i : finishes_[index]) {
    const at::Tensor now = execution.Read(slice.subjects(i).tensor());
    current_[i] = slice.subjects(i).type() == Subject::WEIGHT
                      ? now.sub(current_[i])
                      : now.clone();
  }
  return absl::OkStatus();
}

absl::StatusOr<StepRuns::Values> StepRuns::Run(
    const PrecisionPlan& plan, double perturbation,
    std::optional<ErrorProfile::Run> profiled) {
  Execution execution(loaded_, plan);
  for (int i = 0; i < loaded_.slice().ops_size(); ++i) {
    NANHOUND_RETURN_IF_ERROR(Step(execution, i, perturbation));
    if (profiled) profile_.Add(*profiled, execution, i);
  }
  return std::exchange(current_, Values(current_.size()));
}

absl::StatusOr<StepErrors> StepRuns::Recorded() {
  NANHOUND_ASSIGN_OR_RETURN(const Values recorded,
                            Run({}, 0, ErrorProfile::kRecorded));
  NANHOUND_ASSIGN_OR_RETURN(reference_, Run(PrecisionPlan::PromotedFrom(
                                                0, loaded_.slice().ops_size()),
                                            0, ErrorProfile::kReference));
  FindLostUpdates(recorded);
  return ErrorsOf(recorded);
}

absl::StatusOr<StepErrors> StepRuns::Perturbed(double share) {
  NANHOUND_ASSIGN_OR_RETURN(
      const Values values,
      Run(PrecisionPlan::PromotedFrom(0, loaded_.slice().ops_size()), share,
          ErrorProfile::kPerturbed));
  return ErrorsOf(values);
}

absl::StatusOr<StepErrors> StepRuns::With(const PrecisionPlan& plan) {
  NANHOUND_ASSIGN_OR_RETURN(const Values values, Run(plan, 0, std::nullopt));
  return ErrorsOf(values);
}

void StepRuns::FindLostUpdates(const Values& recorded) {
  for (int i = 0; i < loaded_.slice().subjects_size(); ++i) {
    const Subject& subject = loaded_.slice().subjects(i);
    if (subject.type() != Subject::WEIGHT || !subject.has_op() ||
        !IsLowDtype(subject.tensor().dtype()))
      continue;
    const at::Tensor wanted = reference_[i].nan_to_num(0, 0, 0);
    const at::Tensor lost = wanted.mul(recorded[i].eq(0));
    if (SquaredNorm(lost) <= kMostUpdateLost * SquaredNorm(wanted)) continue;
    loses_update_[i] = true;
    pb::Comparison::LostUpdate& update = lost_updates_.emplace_back();
    update.set_parameter(subject.name());
    update.set_share(lost.count_nonzero().item<double>() /
                     wanted.count_nonzero().item<double>());
  }
}

bool StepRuns::LosesUpdate(uint32_t storage) const {
  for (int i = 0; i < loaded_.slice().subjects_size(); ++i) {
    if (loses_update_[i] &&
        loaded_.slice().subjects(i).tensor().storage() == storage)
      return true;
  }
  return false;
}

StepErrors StepRuns::ErrorsOf(const Values& values) const {
  struct Sums {
    double error = 0;
    double reference = 0;
  };
  std::array<std::optional<Sums>, kMeasureCount> sums;
  for (int i = 0; i < loaded_.slice().subjects_size(); ++i) {
    if (!values[i].defined()) continue;
    // Masks are left out. Where only this run is not finite, all is wrong.
    const at::Tensor reference = reference_[i].nan_to_num(0, 0, 0);
    const at::Tensor value = values[i].nan_to_num(0, 0, 0);
    const bool broke = values[i]
                           .isfinite()
                           .logical_not_()
                           .logical_and_(reference_[i].isfinite())
                           .any()
                           .item<bool>();
    const double norm = SquaredNorm(reference);
    const double error = broke ? norm : SquaredNorm(value.sub(reference));
    const auto add = [&](StepMeasure measure) {
      const Sums before = sums[measure].value_or(Sums());
      sums[measure] = {before.error + error, before.reference + norm};
    };
    add(MeasureOf(loaded_.slice().subjects(i)));
    if (loses_update_[i]) add(kLostUpdates);
  }
  StepErrors errors;
  for (int measure = 0; measure < kMeasureCount; ++measure) {
    if (const std::optional<Sums>& sum = sums[measure]) {
      errors[measure] = sum->reference > 0
                            ? std::sqrt(sum->error / sum->reference)
                        : sum->error > 0 ? 1
                                         : 0;
    }
  }
  return errors;
}

}  // namespace nanhound::replay
