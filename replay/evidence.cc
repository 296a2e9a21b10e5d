#include "replay/evidence.h"

#include <algorithm>
#include <cstdlib>
#include <optional>

#include "absl/algorithm/container.h"
#include "proto/names.h"
#include "proto/print/fix_advice.h"
#include "proto/slice.h"
#include "replay/measure.h"

namespace nanhound::replay {
namespace {

// A remedy further from the origin than this is a guess at best.
constexpr int kReach = 8;
// These bound the copies that are held at once.
constexpr size_t kMaxSuspects = 32;
constexpr size_t kMaxMasks = 8;

// An op of a backward formula counts only if it mirrors its forward op, as mul
// and where do. Other formulas make masks that the user's code never has.
bool MayTakeMask(const pb::Op& op, const OpInfo& info) {
  return (info.Has(OpFact::kDiscards) || info.stem() == "mul") &&
         !IsInTorch(op.site()) && info.stem() == ForwardStem(op.site());
}

std::optional<KnownMask> AsMask(int op, const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kBool) {
    return KnownMask{op, tensor.clone(), /*was_boolean=*/true};
  }
  if (tensor.is_complex() || tensor.numel() < 2) return std::nullopt;
  const at::Tensor values = RealParts(tensor);
  const at::Tensor is_set = values.eq(1);
  if (!values.eq(0).logical_or_(is_set).all().item().toBool()) {
    return std::nullopt;
  }
  return KnownMask{op, is_set};
}

}  // namespace

Evidence::Evidence(const pb::Finding& finding, const LoadedSlice& slice)
    : finding(finding),
      slice(slice),
      flow(slice.slice()),
      suspects(flow.Ancestors(kReach)) {
  suspects.resize(std::min(suspects.size(), kMaxSuspects));
  for (const int index : flow.Ancestors(slice.slice().ops_size())) {
    const OpInfo& info = slice.info(index);
    if (info.row().indexing == Indexing::kByRow &&
        info.Has(OpFact::kRearranges) && op(index).outputs_size() == 1) {
      lookups.insert(index);
    }
  }
}

void Evidence::NoteArguments(int index, Execution& run) {
  const pb::Op& recorded = op(index);
  const OpInfo& info = slice.info(index);
  const bool is_lookup = lookups.contains(index);
  const bool is_wanted =
      absl::c_linear_search(suspects, index) &&
      (RowOf(ForwardStem(recorded.site())).domain != Domain::kAny ||
       info.Has(OpFact::kFactorises) ||
       (index == suspects.front() && info.Has(OpFact::kCopies)));
  if (is_lookup || is_wanted)
    arguments[index].resize(recorded.arguments_size());

  for (int i = 0; i < recorded.arguments_size(); ++i) {
    if (!recorded.arguments(i).has_tensor()) continue;
    const c10::IValue* value = run.Argument(i);
    if (value == nullptr || !value->isTensor()) continue;
    const at::Tensor& tensor = value->toTensor();
    if (tensor.is_floating_point() ? is_wanted : is_lookup) {
      arguments[index][i] = (is_lookup ? tensor : RealParts(tensor)).clone();
    }
    // Of floats, only those that peak at 1 are worth a look at every element.
    const pb::Tensor& described = recorded.arguments(i).tensor();
    const std::optional<int> producer = flow.Producer(index, described);
    if (MayTakeMask(recorded, info) &&
        (!producer || op(*producer).site().phase() != pb::BACKWARD) &&
        (!described.has_census() || described.census().max_abs() == 1)) {
      if (auto mask = AsMask(index, tensor)) masks.push_back(*std::move(mask));
    }
  }
  absl::c_stable_sort(masks, [&](const KnownMask& a, const KnownMask& b) {
    return std::abs(a.op - suspects.front()) <
           std::abs(b.op - suspects.front());
  });
  masks.resize(std::min(masks.size(), kMaxMasks));
}

void Evidence::NoteResult(int index, Execution& run) {
  if (lookups.contains(index) && run.Visible(0).is_floating_point()) {
    looked_up[index] = RealParts(run.Visible(0)).clone();
  }
}

bool IsInTorch(const pb::Site& site) { return IsTorchLine(site.frame()); }

std::string ForwardStem(const pb::Site& site) {
  return StemOf(site.forward_op().empty() ? site.op() : site.forward_op());
}

}  // namespace nanhound::replay
