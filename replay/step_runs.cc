#include "replay/step_runs.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/linalg_vector_norm.h>

#include <algorithm>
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

void Perturb(Execution& execution, const pb::Tensor& weight, double share) {
  const at::Tensor exact = execution.Read(weight);
  // Equal weights, as of a model and its frozen copy, round alike.
  ResetGenerator(exact.device(), "");
  execution.Write(
      weight, at::empty_like(exact).uniform_(1 - share, 1 + share).mul_(exact));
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
      first_writes_(loads_.size()),
      finishes_(loads_.size()),
      kept_(loaded.slice().subjects_size()) {
  const pb::Slice& slice = loaded.slice();
  absl::flat_hash_map<uint32_t, int> first_writers;  // By storage.
  for (int op = 0; op < slice.ops_size(); ++op) {
    for (const pb::Output& output : slice.ops(op).outputs())
      first_writers.try_emplace(output.tensor().storage(), op);
  }
  for (int i = 0; i < slice.subjects_size(); ++i) {
    const Subject& subject = slice.subjects(i);
    const uint32_t storage = subject.tensor().storage();
    if (subject.type() == Subject::COMPILED_RESULT) continue;
    if (subject.has_op()) finishes_[subject.op()].push_back(i);
    if (subject.type() != Subject::WEIGHT) continue;
    loads_[loaded.extent(storage).first_op].push_back(i);
    if (subject.has_op())
      first_writes_[std::min<int>(first_writers[storage], subject.op())]
          .push_back(i);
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
    if (added) {
      entry->second = loaded_.shelf().Put(output.clone(), index);
    } else {
      output.copy_(entry->second->Get());
    }
  }
}

absl::Status StepRuns::Finish(Execution& execution, int index) {
  NANHOUND_RETURN_IF_ERROR(execution.Run());
  if (const std::optional<OpFailure>& failure = execution.failure()) {
    return AboutOp(loaded_.slice(), index,
                   absl::AbortedError(failure->message));
  }
  Pin(execution, index);
  return absl::OkStatus();
}

absl::Status StepRuns::Step(Execution& execution, int index) {
  NANHOUND_RETURN_IF_ERROR(execution.Prepare());
  return Finish(execution, index);
}

absl::Status StepRuns::Run(const PrecisionPlan& plan, double perturbation,
                           std::optional<ErrorProfile::Run> profiled,
                           Take take) {
  const pb::Slice& slice = loaded_.slice();
  Execution execution(loaded_, plan);
  std::vector<Shelf::Handle> before(kept_.size());
  for (int index = 0; index < slice.ops_size(); ++index) {
    NANHOUND_RETURN_IF_ERROR(execution.Prepare());
    for (const int i : loads_[index]) {
      if (perturbation > 0)
        Perturb(execution, slice.subjects(i).tensor(), perturbation);
    }
    for (const int i : first_writes_[index]) {
      const Subject& weight = slice.subjects(i);
      before[i] = loaded_.shelf().Put(execution.Read(weight.tensor()).clone(),
                                      static_cast<int>(weight.op()));
    }
    NANHOUND_RETURN_IF_ERROR(Finish(execution, index));
    for (const int i : finishes_[index]) {
      const at::Tensor now = execution.Read(slice.subjects(i).tensor());
      take(i,
           before[i] ? now.sub(std::exchange(before[i], nullptr)->Get()) : now);
    }
    if (profiled) profile_.Add(*profiled, execution, index);
  }
  return absl::OkStatus();
}

void StepRuns::Keep(int subject, const at::Tensor& value) {
  kept_[subject] = loaded_.shelf().Put(
      value.clone(), static_cast<int>(loaded_.slice().subjects(subject).op()));
}

absl::StatusOr<StepErrors> StepRuns::Recorded() {
  NANHOUND_RETURN_IF_ERROR(
      Run({}, 0, ErrorProfile::kRecorded,
          [&](int subject, const at::Tensor& value) { Keep(subject, value); }));
  Sums sums;
  const auto compare = [&](int subject, const at::Tensor& reference) {
    const at::Tensor recorded = kept_[subject]->Get();
    NoteIfLost(subject, recorded, reference);
    AddError(subject, recorded, reference, sums);
    Keep(subject, reference);
  };
  NANHOUND_RETURN_IF_ERROR(
      Run(PrecisionPlan::PromotedFrom(0, loaded_.slice().ops_size()), 0,
          ErrorProfile::kReference, compare));
  return ErrorsOf(sums);
}

absl::StatusOr<StepErrors> StepRuns::RunAndMeasure(
    const PrecisionPlan& plan, double perturbation,
    std::optional<ErrorProfile::Run> profiled) {
  Sums sums;
  NANHOUND_RETURN_IF_ERROR(Run(
      plan, perturbation, profiled, [&](int subject, const at::Tensor& value) {
        AddError(subject, value, kept_[subject]->Get(), sums);
      }));
  return ErrorsOf(sums);
}

absl::StatusOr<StepErrors> StepRuns::Perturbed(double share) {
  return RunAndMeasure(
      PrecisionPlan::PromotedFrom(0, loaded_.slice().ops_size()), share,
      ErrorProfile::kPerturbed);
}

absl::StatusOr<StepErrors> StepRuns::With(const PrecisionPlan& plan) {
  return RunAndMeasure(plan, 0, std::nullopt);
}

void StepRuns::NoteIfLost(int subject, const at::Tensor& recorded,
                          const at::Tensor& reference) {
  const Subject& weight = loaded_.slice().subjects(subject);
  if (weight.type() != Subject::WEIGHT || !IsLowDtype(weight.tensor().dtype()))
    return;
  const at::Tensor wanted = reference.nan_to_num(0, 0, 0);
  const at::Tensor lost = wanted.mul(recorded.eq(0));
  if (SquaredNorm(lost) <= kMostUpdateLost * SquaredNorm(wanted)) return;
  lost_shares_[subject] = lost.count_nonzero().item<double>() /
                          wanted.count_nonzero().item<double>();
}

std::vector<pb::Comparison::LostUpdate> StepRuns::LostUpdates() const {
  std::vector<pb::Comparison::LostUpdate> updates;
  for (const auto& [subject, share] : lost_shares_) {
    updates.emplace_back().set_share(share);
    updates.back().set_parameter(loaded_.slice().subjects(subject).name());
  }
  return updates;
}

bool StepRuns::LosesUpdate(uint32_t storage) const {
  return absl::c_any_of(lost_shares_, [&](const auto& lost) {
    return loaded_.slice().subjects(lost.first).tensor().storage() == storage;
  });
}

void StepRuns::AddError(int subject, const at::Tensor& value,
                        const at::Tensor& reference, Sums& sums) const {
  // Masks are left out. Where only this run is not finite, all is wrong.
  const at::Tensor truth = reference.nan_to_num(0, 0, 0);
  const bool broke = value.isfinite()
                         .logical_not_()
                         .logical_and_(reference.isfinite())
                         .any()
                         .item<bool>();
  const double norm = SquaredNorm(truth);
  const double error =
      broke ? norm : SquaredNorm(value.nan_to_num(0, 0, 0).sub(truth));
  const auto add = [&](StepMeasure measure) {
    const Norms before = sums[measure].value_or(Norms());
    sums[measure] = {before.error + error, before.reference + norm};
  };
  add(MeasureOf(loaded_.slice().subjects(subject)));
  if (lost_shares_.contains(subject)) add(kLostUpdates);
}

StepErrors StepRuns::ErrorsOf(const Sums& sums) {
  StepErrors errors;
  for (int measure = 0; measure < kMeasureCount; ++measure) {
    if (const std::optional<Norms>& sum = sums[measure]) {
      errors[measure] = sum->reference > 0
                            ? std::sqrt(sum->error / sum->reference)
                        : sum->error > 0 ? 1
                                         : 0;
    }
  }
  return errors;
}

}  // namespace nanhound::replay
