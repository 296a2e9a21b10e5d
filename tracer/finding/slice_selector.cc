#include "tracer/finding/slice_selector.h"

#include <exception>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tracer/finding/slice_filler.h"
#include "tracer/provenance/bad_elements.h"
#include "tracer/tape/restore.h"

namespace nanhound {
namespace {

// A fix that cures more samples is likelier to cure the program, so fewer
// samples must buy at least this many times the ops.
constexpr double kGainWorthFewerSamples = 1.25;
// In the search for samples whose fault reaches the damage.
constexpr int kMaxPartsLookedAt = 4096;
constexpr int kMaxPartsFilled = 32;

bool IsWhole(const SliceChoice& choice) {
  return choice.origin_fits && !choice.chain_cut && !choice.ancestors_cut;
}

// `smaller` has fewer samples than `best`.
bool IsBetter(const SliceChoice& smaller, const SliceChoice& best,
              const Operand& faulty) {
  const auto reach = [](const SliceChoice& choice) {
    return std::tuple(choice.origin_fits, !choice.chain_cut, IsWhole(choice));
  };
  if (reach(smaller) != reach(best)) return reach(smaller) > reach(best);
  // The innermost dimension holds features, not samples. With only some of them
  // the next layer's results are all partial, which more ops do not make up
  // for.
  const auto order = DimsByStride(faulty);
  if (order.size() > 1 && smaller.BoxOf(faulty)[order.back()].size() <
                              faulty.sizes()[order.back()]) {
    return false;
  }
  return static_cast<double>(smaller.members.size()) >=
         static_cast<double>(best.members.size()) * kGainWorthFewerSamples;
}

// Nothing if it is no longer held.
std::optional<bool> IsFiniteIn(const Operand& operand, const Box& box) {
  const absl::StatusOr<at::Tensor> part = Restore(Narrow(operand, box));
  return part.ok() ? std::optional(IsFinite(*part)) : std::nullopt;
}

// Whether the op's output is finite on the part of the batch that `choice`
// keeps. Nothing if that cannot be told.
std::optional<bool> IsFiniteOnPart(const Op& op, const OpDims& dims,
                                   size_t index, const SliceChoice& choice) {
  const Operand& output = *dims.outputs()[index];
  if (!choice.partial.contains(&output)) {
    // One that is not cut comes after a sum over the batch, and shows all of
    // it.
    if (!choice.boxes.contains(&output)) return std::nullopt;
    return IsFiniteIn(output, choice.BoxOf(output));
  }
  if (!op.kind()->discards) return std::nullopt;
  LabelRanges ranges;
  for (const Operand* input : dims.inputs()) {
    const Box box = choice.BoxOf(*input);
    for (size_t dim = 0; dim < box.size(); ++dim) {
      if (box[dim].size() == input->sizes()[dim]) continue;
      ranges[dims.LabelOf(*input, dim)] = box[dim];
    }
  }
  const auto again = Rerun(*dims.Narrowed(ranges), index, std::nullopt);
  return again.ok() ? std::optional(IsFinite(*again)) : std::nullopt;
}

// The fault of one sample may be masked out, as padding is, while that of
// another does the damage. The latest value of the chain that can be had tells.
bool FaultGoesOn(const SliceChoice& choice, const Birth* birth,
                 SliceFiller& filler) {
  for (auto it = choice.members.rbegin(); it != choice.members.rend(); ++it) {
    const SliceChoice::Member& member = it->second;
    if (!member.on_chain) continue;
    const OpDims& dims = filler.DimsOf(
        {member.op, member.positions.empty() ? -1 : *member.positions.begin()});
    for (size_t i = 0; i < dims.outputs().size(); ++i) {
      const Operand& output = *dims.outputs()[i];
      if (!Carries(output, birth) || !output.value->is_float) continue;
      if (const auto finite = IsFiniteOnPart(*member.op, dims, i, choice)) {
        return !*finite;
      }
    }
  }
  return true;
}

// Moves to the next part of the same size. False after the last.
bool Advance(const OpDims& dims, const Operand& operand, LabelRanges* ranges) {
  const auto order = DimsByStride(operand);
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    const auto found = ranges->find(dims.LabelOf(operand, *dim));
    if (found == ranges->end()) continue;
    IndexRange& range = found->second;
    const int64_t size = operand.sizes()[*dim];
    const int64_t length = range.size();
    const bool wraps = range.end == size;
    range.end = wraps ? length : std::min(range.end + length, size);
    range.begin = range.end - length;
    if (!wraps) return true;
  }
  return false;
}

// `first`, unless a later part of its size does the damage and it does not.
SliceChoice WithDamagingSamples(const SliceRequest& request, SliceChoice first,
                                LabelRanges ranges, SliceFiller& filler) {
  const OpDims& dims = filler.DimsOf({request.origin, request.position});
  const Operand& faulty = *request.faulty;
  try {
    if (FaultGoesOn(first, request.birth, filler)) return first;
    for (int looked = 0, filled = 0;
         looked < kMaxPartsLookedAt && filled < kMaxPartsFilled &&
         Advance(dims, faulty, &ranges);
         ++looked) {
      if (IsFiniteIn(faulty, dims.BoxOf(faulty, ranges)) != false) continue;
      ++filled;
      SliceChoice other = filler.Fill(ranges);
      if (other.origin_fits && FaultGoesOn(other, request.birth, filler)) {
        return other;
      }
    }
    first.cuts.emplace_back(
        "The fault in the samples that were kept does not last to the slice's "
        "end, and none were found in which it does.");
  } catch (const std::exception&) {
    // Most likely there was no memory to look. The first part will have to do.
  }
  return first;
}

std::string DescribeCut(const SliceRequest& request,
                        const SliceChoice& choice) {
  const Operand& faulty = *request.faulty;
  const Box box = choice.BoxOf(faulty);
  std::vector<std::string> ranges;
  for (size_t dim = 0; dim < box.size(); ++dim) {
    ranges.push_back(box[dim].size() == faulty.sizes()[dim]
                         ? ":"
                         : absl::StrCat(box[dim].begin, ":", box[dim].end));
  }
  // Scratch results, such as attention's seed, are partial but are no sums.
  const bool has_sums = absl::c_any_of(
      choice.partial,
      [](const Operand* output) { return output->value->is_float; });
  const bool is_output =
      absl::c_any_of(request.origin->outputs,
                     [&](const Operand& output) { return &output == &faulty; });
  return absl::StrCat(
      "To fit --slice, the batch was cut to [", absl::StrJoin(ranges, ", "),
      "] of the origin's ", is_output ? "result" : "input", " of shape [",
      absl::StrJoin(faulty.sizes(), ", "), "].",
      !has_sums ? "" : " Sums over what was cut cover only that part.");
}

SliceChoice ChoosePartOfStep(const SliceRequest& request) {
  SliceFiller filler(request);
  SliceChoice best = filler.Fill({});
  if (!best.over_budget || request.faulty == nullptr || request.origin_only) {
    return best;
  }
  LabelRanges kept;
  const OpDims& dims = filler.DimsOf({request.origin, request.position});
  // The batch is the outermost dimension, or the next after that of time.
  for (const size_t skipped : {0, 1}) {
    for (const LabelRanges& ranges : ShrinkingRanges(
             dims, *request.faulty, request.faulty_index, skipped)) {
      if (IsWhole(best)) break;
      SliceChoice smaller = filler.Fill(ranges);
      if (!IsBetter(smaller, best, *request.faulty)) continue;
      best = std::move(smaller);
      kept = ranges;
    }
  }
  if (kept.empty()) return best;
  if (request.birth != nullptr) {
    best = WithDamagingSamples(request, std::move(best), kept, filler);
  }
  best.cuts.insert(best.cuts.begin(), DescribeCut(request, best));
  return best;
}

}  // namespace

SliceChoice ChooseSlice(SliceRequest request) {
  if (!request.whole_step) return ChoosePartOfStep(request);
  SliceChoice whole = SliceFiller(request).Fill({});
  if (IsWhole(whole) && !whole.over_budget) return whole;
  request.whole_step = false;
  SliceChoice part = ChoosePartOfStep(request);
  part.cuts.insert(
      part.cuts.begin(),
      whole.over_budget
          ? "The whole step was not saved: its inputs exceed --slice."
          : "The whole step was not saved: not all of its ops were still "
            "held.");
  return part;
}

}  // namespace nanhound
