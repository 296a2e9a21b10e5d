#include "tracer/ops/op_traits.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "absl/hash/hash.h"
#include "absl/strings/match.h"
#include "proto/names.h"
#include "proto/op_safety.h"

namespace nanhound {
namespace {

std::optional<size_t> MaskOf(const OpInfo& info) {
  const auto bias = info.Find("attn_bias");
  return bias ? bias : info.Find("attn_mask");
}

std::optional<size_t> ReductionOf(const OpInfo& info) {
  const std::optional<size_t> reduction = info.Find("reduction");
  const bool is_enum = info.is_aten() && reduction &&
                       info.schema().arguments()[*reduction].type()->kind() ==
                           c10::IntType::Kind;
  return is_enum ? reduction : std::nullopt;
}

}  // namespace

OpTraits::OpTraits(const c10::OperatorHandle& op)
    : info(op),
      asserts(HowItAsserts(info)),
      copies(info.Has(OpFact::kCopies)),
      taints_integers(copies || info.Has(OpFact::kFactorises)),
      moves_data(copies || info.Has(OpFact::kRearranges)),
      keeps_finite(info.Has(OpFact::kKeepsFinite)),
      discards(info.Has(OpFact::kDiscards)),
      takes_masks(info.Has(OpFact::kTakesMasks) || MaskOf(info)),
      adds(moves_data || info.Has(OpFact::kAdds)),
      outgrows_fp64(info.Has(OpFact::kGrowsFast)),
      has_poles(!info.is_aten() || info.Has(OpFact::kHasPoles)),
      repeatable(info.is_aten() &&
                 (info.is_pointwise() || info.Has(OpFact::kRepeatable))),
      may_rerun(!info.Has(OpFact::kOnlyChecks) && !RefusalToRun(info.name())),
      unscales(info.Has(OpFact::kUnscales)),
      updates_scale(info.Has(OpFact::kUpdatesScale)),
      spreads(info.Has(OpFact::kSpreads)),
      scrubs(info.Has(OpFact::kScrubs)),
      reads_out(info.Has(OpFact::kReadsOut)),
      is_graph(info.name() == kGraphOp),
      is_triton(absl::StartsWith(info.name(), kTritonOpPrefix)),
      casts(copies && info.Find("dtype") == 1U),
      examines(scrubs || unscales || casts || info.Has(OpFact::kTestsForThem) ||
               info.Has(OpFact::kCompares)),
      family(absl::HashOf(OpFamily(info.name()))),
      pass_rule(info),
      mask(MaskOf(info)),
      reduction(ReductionOf(info)) {}

}  // namespace nanhound
