#include "replay/origin_check.h"

#include <ATen/ExpandUtils.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "proto/base/status_macros.h"
#include "proto/slice.h"
#include "replay/measure.h"
#include "replay/side_by_side.h"
#include "tracer/ops/argument_codec.h"

namespace nanhound::replay {
namespace {

constexpr int64_t kExamples = 5;
// An element below this share of the largest may be all cancellation error, so
// its error is judged as if it were that large.
constexpr double kNoiseFloor = 1e-2;

using NamedNumber = ElementComparison::Number;
// Each output of the op in one run; empty if it raised.
using Outputs = std::vector<at::Tensor>;

// 0 where it is finite, and another number for each of NaN, +Inf and -Inf.
at::Tensor Classes(const at::Tensor& tensor) {
  const at::Tensor parts = RealParts(tensor);
  return parts.where(parts.isfinite().logical_not(), 0)
      .nan_to_num(1, 2, 3)
      .to(at::kByte);
}

bool HasInputs(const pb::Op& op, Execution& prepared) {
  const std::vector<at::Tensor> inputs = prepared.Inputs();
  const std::vector<TensorArgument> arguments = TensorArguments(op);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const bool is_read = inputs[i].defined() && inputs[i].numel() > 0;
    if (is_read && arguments[i].tensor->blob() == 0) return false;
  }
  return true;
}

absl::Status CompareWithRecording(LoadedSlice& loaded, const Outputs& replayed,
                                  OriginCheck* check) {
  const pb::Op& op = loaded.slice().ops(0);
  check->bit_exact = !op.outputs().empty();
  const int compared = loaded.info(0).has_scratch()
                           ? std::min(op.outputs_size(), 1)
                           : op.outputs_size();
  for (int i = 0; i < compared; ++i) {
    const pb::Tensor& recorded = op.outputs(i).tensor();
    if (replayed[i].numel() == 0) continue;
    if (recorded.blob() == 0) {
      check->bit_exact = false;
      continue;
    }
    NANHOUND_ASSIGN_OR_RETURN(const at::Tensor saved, loaded.Saved(recorded));
    const at::Tensor got =
        StoredElements(replayed[i]).clone(at::MemoryFormat::Contiguous);
    const auto bytes = [](const at::Tensor& tensor) {
      return ViewOf(tensor.storage(), at::kByte,
                    {tensor.numel() * tensor.element_size()}, {1}, 0);
    };
    const auto note_error = [&](double error) {
      check->error_from_recording =
          std::max(check->error_from_recording.value_or(0), error);
    };
    note_error(0);
    if (bytes(got).equal(bytes(saved))) continue;
    check->bit_exact = false;
    note_error(IsFloatOrComplex(got) ? Measure(got, saved).relative_error : 1);
    if (!IsFloatOrComplex(got)) continue;
    const at::Tensor before = Classes(saved);
    const at::Tensor now = Classes(got);
    const int64_t differing = before.ne(now).sum().item().toLong();
    if (differing > 0) note_error(1);
    // Another device has other auxiliary outputs, and rounds differently.
    const bool agrees =
        loaded.rounding_may_differ()
            ? i > 0 || before.any().item().toBool() == now.any().item().toBool()
            : differing == 0;
    if (!agrees) {
      check->mismatch = absl::StrCat(
          "run alone, the origin has other non-finite "
          "values than recorded, in ",
          differing, " of ", before.numel(), " elements");
    }
  }
  return absl::OkStatus();
}

double ElementAt(at::Tensor tensor, const std::vector<int64_t>& index) {
  for (const int64_t position : index) tensor = tensor.select(0, position);
  return tensor.item().toDouble();
}

absl::StatusOr<std::vector<NamedNumber>> OperandsAt(
    LoadedSlice& loaded, const pb::Output& output, c10::IntArrayRef sizes,
    const std::vector<int64_t>& index) {
  const pb::Op& op = loaded.slice().ops(0);
  const std::vector<TensorArgument> tensors = TensorArguments(op);
  const int position = output.in_place() ? tensors[output.index()].position
                                         : static_cast<int>(output.index());
  std::vector<NamedNumber> operands;
  for (const pb::Argument& argument : op.arguments()) {
    const bool listed =
        position >= 0 && position < argument.list().items_size();
    const pb::Argument& value =
        listed ? argument.list().items(position) : argument;
    if (value.has_real()) operands.push_back({argument.name(), value.real()});
    if (value.has_integer() && argument.name() != "alpha") {
      operands.push_back(
          {argument.name(), static_cast<double>(value.integer())});
    }
    if (value.tensor().blob() == 0) continue;
    NANHOUND_ASSIGN_OR_RETURN(const at::Tensor saved,
                              loaded.Saved(value.tensor()));
    if (saved.is_complex() || !at::is_expandable_to(saved.sizes(), sizes))
      continue;
    operands.push_back(
        {argument.name(), ElementAt(saved.expand(sizes), index)});
  }
  return operands;
}

// The output to show: the float one with the most non-finite elements.
int WorstOutput(const Outputs& outputs) {
  int worst = -1;
  int64_t most = -1;
  for (int i = 0; std::cmp_less(i, outputs.size()); ++i) {
    if (!IsFloatOrComplex(outputs[i]) || outputs[i].numel() == 0) continue;
    const int64_t count = Measure(outputs[i]).non_finite();
    if (count > most) worst = i;
    most = std::max(most, count);
  }
  return worst;
}

absl::Status CompareElements(LoadedSlice& loaded,
                             const std::vector<Outputs>& runs, size_t compared,
                             OriginCheck* check) {
  const int output = WorstOutput(runs[compared]);
  if (output < 0 || runs[kReferenceRun].empty()) return absl::OkStatus();
  const at::Tensor value = RealParts(runs[compared][output]);
  const at::Tensor reference = RealParts(runs[kReferenceRun][output]);
  const at::Tensor classes = Classes(value);
  const at::Tensor other_class = classes.ne(Classes(reference));
  const at::Tensor allowed =
      reference.abs()
          .clamp_min_(kNoiseFloor * Measure(reference).max_abs)
          .mul_(kTolerance);
  const at::Tensor diverges =
      value.sub(reference).abs_().gt(allowed).logical_or_(other_class);
  check->compared = check->runs[compared].name;
  check->sizes = value.sizes().vec();
  check->elements = value.numel();
  check->diverging = diverges.sum().item().toLong();

  const at::Tensor shown = other_class.any().item().toBool() ? other_class
                           : check->diverging > 0            ? diverges
                                                             : classes;
  const at::Tensor positions =
      shown.reshape(-1).nonzero().slice(0, 0, kExamples).cpu();
  for (int64_t i = 0; i < positions.size(0); ++i) {
    ElementComparison& example = check->examples.emplace_back();
    example.index.resize(value.dim());
    int64_t rest = positions[i].item().toLong();
    for (int64_t dim = value.dim() - 1; dim >= 0; --dim) {
      example.index[dim] = rest % value.size(dim);
      rest /= value.size(dim);
    }
    for (size_t run = 0; run < runs.size(); ++run) {
      if (runs[run].empty()) continue;
      example.results.push_back(
          {check->runs[run].name,
           ElementAt(RealParts(runs[run][output]), example.index)});
    }
    example.error = std::abs(ElementAt(value, example.index) -
                             ElementAt(reference, example.index));
    if (!loaded.info(0).is_pointwise()) continue;
    NANHOUND_ASSIGN_OR_RETURN(
        example.inputs,
        OperandsAt(loaded, loaded.slice().ops(0).outputs(output), value.sizes(),
                   example.index));
  }
  // If the slice holds a part of the output, users still think of the whole.
  const pb::Tensor& part = loaded.slice().ops(0).outputs(output).tensor();
  for (int dim = 0; dim < part.whole_sizes_size(); ++dim) {
    check->sizes[dim] = part.whole_sizes(dim);
    for (ElementComparison& example : check->examples) {
      example.index[dim] += part.start(dim);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<OriginCheck> Reproduce(LoadedSlice& origin) {
  const pb::Op& op = origin.slice().ops(0);
  OriginCheck check;
  Execution run(origin, {});
  NANHOUND_RETURN_IF_ERROR(run.Prepare());
  if (!HasInputs(op, run)) {
    check.skipped = "its inputs were not all saved";
    return check;
  }
  NANHOUND_RETURN_IF_ERROR(run.Run());
  const std::optional<OpFailure>& failure = run.failure();
  if (failure && op.error().empty()) {
    check.mismatch =
        absl::StrCat("run alone, the origin raises: ", failure->message);
  } else if (!failure && !op.error().empty()) {
    check.mismatch = "run alone, the origin does not raise";
  } else if (!failure) {
    Outputs outputs(op.outputs_size());
    for (int i = 0; i < op.outputs_size(); ++i) outputs[i] = run.Visible(i);
    NANHOUND_RETURN_IF_ERROR(CompareWithRecording(origin, outputs, &check));
  }
  // An op that ran under a fix read fp32 shadows. The trace holds only the
  // rounded values, so run alone it is bound to differ.
  if (op.promoted()) check.mismatch.clear();
  return check;
}

absl::StatusOr<OriginCheck> CheckOrigin(
    LoadedSlice& origin, const std::vector<std::string>& what_ifs) {
  const pb::Op& op = origin.slice().ops(0);
  NANHOUND_ASSIGN_OR_RETURN(OriginCheck check, Reproduce(origin));
  if (!check.skipped.empty()) return check;
  std::vector<Outputs> outputs(2 + what_ifs.size());
  const auto keep = [&](int, const std::vector<Execution*>& runs) {
    for (size_t run = 0; run < runs.size(); ++run) {
      for (int i = 0; runs[run] != nullptr && i < op.outputs_size(); ++i) {
        outputs[run].push_back(run == kReferenceRun ? runs[run]->Widened(i)
                                                    : runs[run]->Visible(i));
      }
    }
  };
  NANHOUND_ASSIGN_OR_RETURN(check.runs, RunSideBySide(origin, what_ifs, keep));

  // If the op was recorded in fp32, comparing that with fp32 would show
  // nothing.
  const size_t compared = TouchesLowPrecision(op) || what_ifs.empty()
                              ? kRecordedRun
                              : kReferenceRun + 1;
  NANHOUND_RETURN_IF_ERROR(CompareElements(origin, outputs, compared, &check));
  return check;
}

}  // namespace nanhound::replay
