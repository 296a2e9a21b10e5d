#include "tracer/ops/op_traits.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "absl/hash/hash.h"
#include "proto/base/text.h"
#include "tracer/ops/word_set.h"

namespace nanhound {
namespace {

constexpr char kCopies[] = "_to_copy copy clone _pin_memory lift_fresh_copy";
constexpr char kRearranges[] =
    "cat stack index index_select gather embedding take masked_select flip "
    "roll repeat constant_pad_nd";
constexpr char kDiscards[] =
    "where masked_fill masked_select index index_select gather index_put "
    "_index_put_impl index_fill scatter tril triu threshold_backward "
    "nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward";
constexpr char kTakesMasks[] =
    "_softmax _safe_softmax _masked_softmax _log_softmax_backward_data exp "
    "sigmoid logsumexp logaddexp maximum max amax topk clamp clamp_min";
// Their `info` result says whether the factorisation failed.
constexpr char kFactorises[] =
    "linalg_cholesky_ex linalg_inv_ex _linalg_solve_ex linalg_lu_factor_ex "
    "linalg_ldl_factor_ex";
constexpr char kAdds[] = "add addmm baddbmm sum mean where masked_fill";
constexpr char kPoles[] =
    "div floor_divide addcdiv reciprocal rsqrt pow log log2 log10 log1p xlogy "
    "special_xlog1py logit logit_backward atanh lgamma digamma polygamma "
    "erfinv special_ndtri _linalg_slogdet linalg_solve_triangular "
    "linalg_inv_ex _linalg_solve_ex _ctc_loss _fused_adam _fused_adamw "
    "_fused_adagrad";
constexpr char kGrowsFast[] =
    "exp exp2 expm1 sinh cosh pow ldexp prod cumprod i0 special_i1 "
    "special_erfcx linalg_matrix_exp _linalg_det linalg_vector_norm";
constexpr char kRepeatable[] =
    "mm addmm bmm convolution native_batch_norm cudnn_batch_norm "
    "native_group_norm native_layer_norm";

std::optional<size_t> MaskOf(const OpInfo& info) {
  const auto bias = info.Find("attn_bias");
  return bias ? bias : info.Find("attn_mask");
}

}  // namespace

OpTraits::OpTraits(const c10::OperatorHandle& op)
    : info(op),
      family(absl::HashOf(OpFamily(info.name()))),
      asserts(HowItAsserts(info)),
      pass_rule(info),
      copies(IsOneOf(info.stem(), kCopies)),
      taints_integers(copies || IsOneOf(info.stem(), kFactorises)),
      moves_data(copies || IsOneOf(info.stem(), kRearranges)),
      keeps_finite(info.stem() == "relu"),
      discards(IsOneOf(info.stem(), kDiscards)),
      takes_masks(IsOneOf(info.stem(), kTakesMasks) || MaskOf(info)),
      adds(moves_data || IsOneOf(info.stem(), kAdds)),
      outgrows_fp64(IsOneOf(info.stem(), kGrowsFast)),
      has_poles(!info.is_aten() || IsOneOf(info.stem(), kPoles)),
      mask(MaskOf(info)),
      repeatable(info.is_aten() &&
                 (info.is_pointwise() || IsOneOf(info.stem(), kRepeatable))),
      unscales(info.stem() == "_amp_foreach_non_finite_check_and_unscale"),
      updates_scale(info.stem() == "_amp_update_scale") {}

}  // namespace nanhound
