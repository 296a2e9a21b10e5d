// All that nanhound knows about each op beyond its schema, one row for each.
// op_table.h says what the columns and the facts mean.
#include "tracer/ops/op_table.h"

#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"

namespace nanhound {
namespace op_table {
namespace {

using enum OpFact;

template <typename... Positions>
constexpr uint32_t Args(Positions... positions) {
  return ((uint32_t{1} << positions) | ...);
}

constexpr OpRow kRows[] = {
    // Whole namespaces.
    {.name = "aten::*", .facts = {kNoSideEffects}},
    {.name = "torchvision::*", .facts = {kNoSideEffects}},
    {.name = "c10d::*", .facts = {kCollective}},
    {.name = "_c10d_functional::*", .facts = {kCallsOtherOps}},
    {.name = "_c10d_functional_autograd::*", .facts = {kCallsOtherOps}},

    // Ops with hidden writes, and their kin.
    {.name = "native_batch_norm",
     .facts = {kWritesOnlyInTraining, kRepeatable},
     .hidden_writes = {"running_mean", "running_var"},
     .passes_on = Args(0)},
    {.name = "cudnn_batch_norm",
     .facts = {kWritesOnlyInTraining, kRepeatable},
     .hidden_writes = {"running_mean", "running_var"},
     .passes_on = Args(0),
     .stand_in = PortableOp::kBatchNorm},
    {.name = "miopen_batch_norm",
     .facts = {kWritesOnlyInTraining},
     .hidden_writes = {"running_mean", "running_var"}},
    {.name = "batch_norm_update_stats",
     .hidden_writes = {"running_mean", "running_var"}},
    {.name = "batch_norm_gather_stats",
     .hidden_writes = {"running_mean", "running_var"}},
    {.name = "batch_norm_gather_stats_with_counts",
     .hidden_writes = {"running_mean", "running_var"}},
    {.name = "_native_batch_norm_legit", .facts = {kWritesOnlyInTraining}},
    {.name = "_cudnn_rnn",
     .facts = {kWritesOnlyInTraining},
     .hidden_writes = {"dropout_state"}},
    {.name = "miopen_rnn",
     .facts = {kWritesOnlyInTraining},
     .hidden_writes = {"dropout_state"}},
    {.name = "_cudnn_rnn_backward",
     .facts = {kReadsWorkspace},
     .hidden_writes = {"reserve"}},
    {.name = "miopen_rnn_backward",
     .facts = {kReadsWorkspace},
     .hidden_writes = {"reserve"}},
    {.name = "mkldnn_rnn_layer_backward", .facts = {kReadsWorkspace}},
    // It writes one rank's part of `all_gather_output`. The rest is not yet
    // filled, so only the copy inside it shows what was written.
    {.name = "fsdp::all_gather_copy_in", .facts = {kCallsOtherOps}},
    // It writes the variable's gradient, which is no argument at all.
    {.name = "inductor::accumulate_grad", .facts = {kCallsOtherOps}},

    // Collectives.
    {.name = "c10d::send", .facts = {kOnlySends}},
    {.name = "c10d::recv", .facts = {kOverwrites}},
    {.name = "c10d::recv_any_source", .facts = {kOverwrites}},
    {.name = "c10d::check_for_nan",
     .facts = {kOnlyMetadata, kNotInOldestTorch}},

    // Allocating and filling.
    {.name = "empty", .facts = {kAllocates}},
    {.name = "empty_like", .facts = {kAllocates, kTakesOnlyShape}},
    {.name = "empty_strided", .facts = {kAllocates}},
    {.name = "empty_permuted", .facts = {kAllocates}},
    {.name = "new_empty", .facts = {kAllocates, kTakesOnlyShape}},
    {.name = "new_empty_strided", .facts = {kAllocates, kTakesOnlyShape}},
    {.name = "lift_fresh", .facts = {kAllocates, kHandsIn}},
    {.name = "full_like", .facts = {kTakesOnlyShape}},
    {.name = "ones_like", .facts = {kTakesOnlyShape, kSeedsBackward}},
    {.name = "zeros_like", .facts = {kTakesOnlyShape}},
    {.name = "new_full", .facts = {kTakesOnlyShape}},
    {.name = "new_ones", .facts = {kTakesOnlyShape}},
    {.name = "new_zeros", .facts = {kTakesOnlyShape}},
    {.name = "fill", .facts = {kOverwrites}},
    {.name = "zero", .facts = {kOverwrites}},

    // Views that their schemas do not mark.
    {.name = "_unsafe_view", .facts = {kOnlyMetadata}},
    {.name = "unsafe_split", .facts = {kOnlyMetadata}},
    {.name = "unsafe_split_with_sizes", .facts = {kOnlyMetadata}},
    {.name = "record_stream", .facts = {kOnlyMetadata}},
    {.name = "set", .facts = {kOnlyMetadata}},
    {.name = "resize", .facts = {kOnlyMetadata}},
    {.name = "resize_as", .facts = {kOnlyMetadata}},
    {.name = "_resize_output", .facts = {kOnlyMetadata}},
    {.name = "_efficientzerotensor", .facts = {kOnlyMetadata}},
    {.name = "shallow_copy_data", .facts = {kOnlyMetadata, kNotInOldestTorch}},
    {.name = "inductor::resize_storage_bytes", .facts = {kOnlyMetadata}},
    {.name = "inductor::_reinterpret_tensor", .facts = {kOnlyMetadata}},

    // Random numbers.
    {.name = "rand_like", .facts = {kTakesOnlyShape}},
    {.name = "randn_like", .facts = {kTakesOnlyShape}},
    {.name = "randint_like", .facts = {kTakesOnlyShape}},
    {.name = "uniform", .facts = {kOverwrites}},
    {.name = "normal", .facts = {kOverwrites}},
    {.name = "random", .facts = {kOverwrites}},
    {.name = "exponential", .facts = {kOverwrites}},
    {.name = "cauchy", .facts = {kOverwrites}},
    {.name = "geometric", .facts = {kOverwrites}},
    {.name = "log_normal", .facts = {kOverwrites}},
    {.name = "_philox_normal", .facts = {kOverwrites, kNotInOldestTorch}},
    {.name = "_philox_uniform", .facts = {kOverwrites, kNotInOldestTorch}},
    {.name = "_philox_randint", .facts = {kOverwrites, kNotInOldestTorch}},
    {.name = "bernoulli", .facts = {kOverwrites, kAssertsOnValues}},
    {.name = "multinomial", .facts = {kAssertsOnValues}},
    {.name = "poisson", .facts = {kAssertsOnValues}},
    {.name = "native_dropout",
     .facts = {kReturnsDropoutMask},
     .passes_on = Args(0),
     .when = PassesWhen::kDropoutKeepsSome},
    {.name = "native_dropout_backward", .passes_on = Args(0)},

    // Copying and selecting.
    {.name = "_to_copy", .facts = {kCopies}, .passes_on = Args(0)},
    {.name = "copy", .facts = {kOverwrites, kCopies}, .passes_on = Args(1)},
    {.name = "clone", .facts = {kCopies}, .passes_on = Args(0)},
    {.name = "_pin_memory", .facts = {kCopies}},
    {.name = "lift_fresh_copy", .facts = {kCopies}},
    {.name = "cat", .facts = {kRearranges}, .passes_on = Args(0)},
    {.name = "stack", .facts = {kRearranges}, .passes_on = Args(0)},
    {.name = "flip", .facts = {kRearranges}},
    {.name = "roll", .facts = {kRearranges}},
    {.name = "repeat", .facts = {kRearranges}},
    {.name = "repeat_interleave", .facts = {kMayAssert}},
    {.name = "constant_pad_nd", .facts = {kRearranges}},
    {.name = "where", .facts = {kDiscards, kAdds}},
    {.name = "masked_fill", .facts = {kDiscards, kAdds}},
    {.name = "masked_select", .facts = {kRearranges, kDiscards}},
    {.name = "masked_scatter", .facts = {kMayAssert}},
    {.name = "tril", .facts = {kDiscards}},
    {.name = "triu", .facts = {kDiscards}},
    {.name = "slice_backward", .passes_on = Args(0)},
    {.name = "select_backward", .passes_on = Args(0)},

    // Reading through an index.
    {.name = "embedding",
     .facts = {kReadsIndexedRows, kRearranges, kAssertsOnIndices},
     .indexing = Indexing::kByRow},
    {.name = "_embedding_bag",
     .facts = {kReadsIndexedRows, kReturnsScratch, kAssertsOnIndices},
     .indexing = Indexing::kByRow},
    {.name = "_embedding_bag_forward_only",
     .facts = {kReadsIndexedRows, kReturnsScratch, kAssertsOnIndices},
     .indexing = Indexing::kByRow},
    {.name = "index_select",
     .facts = {kReadsIndexedRows, kRearranges, kDiscards, kAssertsOnIndices},
     .indexing = Indexing::kAlongDim},
    {.name = "gather",
     .facts = {kReadsIndexedRows, kRearranges, kDiscards, kAssertsOnIndices},
     .indexing = Indexing::kAlongDim},
    {.name = "take",
     .facts = {kReadsIndexedRows, kRearranges, kAssertsOnIndices},
     .indexing = Indexing::kFlat},
    {.name = "index",
     .facts = {kReadsIndexedRows, kRearranges, kDiscards, kAssertsOnIndices},
     .indexing = Indexing::kByList},
    {.name = "_unsafe_index",
     .facts = {kReadsIndexedRows, kAssertsOnIndices},
     .indexing = Indexing::kByList},

    // Writing through an index.
    {.name = "scatter",
     .facts = {kWritesIndexedRows, kDiscards, kAssertsOnIndices},
     .indexing = Indexing::kAlongDim},
    {.name = "scatter_add",
     .facts = {kWritesIndexedRows, kAssertsOnIndices},
     .indexing = Indexing::kAlongDim},
    {.name = "scatter_reduce",
     .facts = {kWritesIndexedRows, kAssertsOnIndices},
     .indexing = Indexing::kAlongDim},
    {.name = "index_add",
     .facts = {kWritesIndexedRows, kAssertsOnIndices},
     .indexing = Indexing::kAlongDim},
    {.name = "index_copy",
     .facts = {kWritesIndexedRows, kAssertsOnIndices},
     .indexing = Indexing::kAlongDim},
    {.name = "index_reduce",
     .facts = {kWritesIndexedRows, kAssertsOnIndices},
     .indexing = Indexing::kAlongDim},
    {.name = "index_fill",
     .facts = {kWritesIndexedRows, kDiscards, kAssertsOnIndices},
     .indexing = Indexing::kAlongDimWrapping},
    {.name = "put",
     .facts = {kWritesIndexedRows, kAssertsOnIndices},
     .indexing = Indexing::kFlat},
    {.name = "index_put",
     .facts = {kWritesIndexedRows, kDiscards, kAssertsOnIndices},
     .indexing = Indexing::kByList},
    {.name = "_index_put_impl",
     .facts = {kWritesIndexedRows, kDiscards, kAssertsOnIndices},
     .indexing = Indexing::kByList},
    {.name = "_unsafe_index_put",
     .facts = {kAssertsOnIndices},
     .indexing = Indexing::kByList},
    {.name = "embedding_renorm",
     .facts = {kWritesIndexedRows, kMayAssert},
     .indexing = Indexing::kByRowWrapping},
    {.name = "max_unpool2d", .facts = {kMayAssert}},
    {.name = "max_unpool3d", .facts = {kMayAssert}},

    // Arithmetic.
    {.name = "add", .facts = {kAdds}, .passes_on = Args(0, 1)},
    {.name = "sub", .passes_on = Args(0, 1)},
    {.name = "rsub", .passes_on = Args(0, 1)},
    {.name = "mul", .passes_on = Args(0, 1)},
    {.name = "div", .facts = {kHasPoles}, .passes_on = Args(0)},
    {.name = "floor_divide", .facts = {kHasPoles}},
    {.name = "neg", .passes_on = Args(0)},
    {.name = "abs", .passes_on = Args(0)},
    {.name = "lerp", .passes_on = Args(0, 1)},
    {.name = "addcmul", .passes_on = Args(0, 1, 2)},
    {.name = "addcdiv", .facts = {kHasPoles}, .passes_on = Args(0, 1)},
    {.name = "reciprocal", .facts = {kHasPoles}},
    {.name = "sqrt", .passes_on = Args(0)},
    {.name = "rsqrt", .facts = {kHasPoles}},
    {.name = "pow",
     .facts = {kHasPoles, kGrowsFast},
     .passes_on = Args(0),
     .when = PassesWhen::kExponentIsPositive},
    {.name = "ldexp", .facts = {kGrowsFast}},
    {.name = "maximum", .facts = {kTakesMasks}},
    {.name = "clamp", .facts = {kTakesMasks}},
    {.name = "clamp_min", .facts = {kTakesMasks}},

    // Exponentials, logarithms and special functions.
    {.name = "exp", .facts = {kTakesMasks, kGrowsFast}},
    {.name = "exp2", .facts = {kGrowsFast}},
    {.name = "expm1", .facts = {kGrowsFast}},
    {.name = "sinh", .facts = {kGrowsFast}},
    {.name = "cosh", .facts = {kGrowsFast}},
    {.name = "atanh", .facts = {kHasPoles}},
    {.name = "log", .facts = {kHasPoles}, .passes_on = Args(0)},
    {.name = "log2", .facts = {kHasPoles}},
    {.name = "log10", .facts = {kHasPoles}},
    {.name = "log1p", .facts = {kHasPoles}},
    {.name = "logaddexp", .facts = {kTakesMasks}},
    {.name = "xlogy", .facts = {kHasPoles}},
    {.name = "special_xlog1py", .facts = {kHasPoles}},
    {.name = "logit", .facts = {kHasPoles}},
    {.name = "logit_backward", .facts = {kHasPoles}},
    {.name = "lgamma", .facts = {kHasPoles}},
    {.name = "digamma", .facts = {kHasPoles}},
    {.name = "polygamma", .facts = {kHasPoles}},
    {.name = "erfinv", .facts = {kHasPoles}},
    {.name = "special_ndtri", .facts = {kHasPoles}},
    {.name = "special_erfcx", .facts = {kGrowsFast}},
    {.name = "i0", .facts = {kGrowsFast}},
    {.name = "special_i1", .facts = {kGrowsFast}},

    // Reductions.
    {.name = "sum", .facts = {kAdds}, .passes_on = Args(0)},
    {.name = "mean", .facts = {kAdds}, .passes_on = Args(0)},
    {.name = "cumsum", .passes_on = Args(0)},
    {.name = "prod", .facts = {kGrowsFast}},
    {.name = "cumprod", .facts = {kGrowsFast}},
    {.name = "max", .facts = {kMixesElements, kTakesMasks}},
    {.name = "amax", .facts = {kTakesMasks}},
    {.name = "topk", .facts = {kTakesMasks}},
    {.name = "logsumexp", .facts = {kTakesMasks}},
    {.name = "norm", .facts = {kMixesElements}},
    {.name = "powsum", .facts = {kMixesElements}},
    {.name = "linalg_vector_norm", .facts = {kGrowsFast}},

    // Matrix products and convolutions.
    {.name = "mm",
     .facts = {kMixesElements, kRepeatable},
     .passes_on = Args(0, 1)},
    {.name = "bmm", .facts = {kRepeatable}, .passes_on = Args(0, 1)},
    {.name = "addmm",
     .facts = {kSkipsSelfAtBetaZero, kAdds, kRepeatable},
     .passes_on = Args(0, 1, 2),
     .when = PassesWhen::kBothTermsCount},
    {.name = "baddbmm",
     .facts = {kSkipsSelfAtBetaZero, kAdds},
     .passes_on = Args(0, 1, 2),
     .when = PassesWhen::kBothTermsCount},
    {.name = "addbmm", .facts = {kSkipsSelfAtBetaZero}},
    {.name = "addmv", .facts = {kSkipsSelfAtBetaZero}},
    {.name = "addr", .facts = {kSkipsSelfAtBetaZero}},
    {.name = "_addmm_activation", .facts = {kSkipsSelfAtBetaZero}},
    {.name = "_grouped_mm", .facts = {kMayAssert}},
    // It passes nothing on: some of cuDNN's fp16 kernels make -inf finite.
    {.name = "convolution", .facts = {kRepeatable}},
    {.name = "cudnn_convolution", .stand_in = PortableOp::kConvolution},
    {.name = "convolution_backward",
     .passes_on = Args(0),
     .when = PassesWhen::kEveryWindowHoldsAPixel},

    // Linear algebra.
    {.name = "linalg_cholesky_ex", .facts = {kFactorises}},
    {.name = "linalg_inv_ex", .facts = {kHasPoles, kFactorises}},
    {.name = "_linalg_solve_ex", .facts = {kHasPoles, kFactorises}},
    {.name = "linalg_lu_factor_ex", .facts = {kFactorises}},
    {.name = "linalg_ldl_factor_ex", .facts = {kFactorises}},
    {.name = "linalg_solve_triangular", .facts = {kHasPoles}},
    {.name = "_linalg_det", .facts = {kGrowsFast}},
    {.name = "_linalg_slogdet", .facts = {kHasPoles}},
    {.name = "linalg_matrix_exp", .facts = {kGrowsFast}},
    {.name = "_linalg_check_errors", .facts = {kOnlyChecks}},

    // Activations and norms.
    {.name = "relu", .facts = {kKeepsFinite}},
    {.name = "threshold_backward", .facts = {kDiscards}},
    {.name = "sigmoid", .facts = {kTakesMasks}},
    {.name = "sigmoid_backward", .passes_on = Args(0)},
    {.name = "silu", .passes_on = Args(0)},
    {.name = "silu_backward", .passes_on = Args(0)},
    {.name = "gelu_backward", .passes_on = Args(0)},
    {.name = "tanh_backward", .passes_on = Args(0)},
    {.name = "_softmax", .facts = {kTakesMasks}},
    {.name = "_safe_softmax", .facts = {kTakesMasks}},
    {.name = "_masked_softmax", .facts = {kTakesMasks}},
    {.name = "_softmax_backward_data", .passes_on = Args(0)},
    {.name = "_log_softmax", .passes_on = Args(0)},
    {.name = "_log_softmax_backward_data",
     .facts = {kTakesMasks},
     .passes_on = Args(0)},
    {.name = "native_layer_norm", .facts = {kRepeatable}, .passes_on = Args(0)},
    {.name = "native_layer_norm_backward", .passes_on = Args(0)},
    {.name = "native_group_norm", .facts = {kRepeatable}, .passes_on = Args(0)},
    {.name = "native_batch_norm_backward", .passes_on = Args(0)},
    {.name = "cudnn_batch_norm_backward",
     .passes_on = Args(1),
     .stand_in = PortableOp::kBatchNormBackward},

    // Fused attention.
    {.name = "_cudnn_attention_backward", .facts = {kHalfOnly, kTrustsDtype}},
    {.name = "_cudnn_attention_forward",
     .facts = {kReturnsScratch, kHalfOnly, kTrustsDtype}},
    {.name = "_cudnn_attention_forward_no_dropout_inplace",
     .facts = {kHalfOnly, kTrustsDtype, kNotInOldestTorch}},
    {.name = "_efficient_attention_forward", .facts = {kReturnsScratch}},
    {.name = "_flash_attention_backward", .facts = {kHalfOnly}},
    {.name = "_flash_attention_forward", .facts = {kReturnsScratch, kHalfOnly}},
    {.name = "_flash_attention_forward_no_dropout_inplace",
     .facts = {kHalfOnly, kNotInOldestTorch}},
    {.name = "_scaled_dot_product_cudnn_attention",
     .facts = {kReturnsScratch, kHalfOnly, kTrustsDtype},
     .stand_in = PortableOp::kAttention},
    {.name = "_scaled_dot_product_cudnn_attention_backward",
     .facts = {kHalfOnly, kTrustsDtype}},
    {.name = "_scaled_dot_product_efficient_attention",
     .facts = {kReturnsScratch},
     .stand_in = PortableOp::kAttention},
    {.name = "_scaled_dot_product_flash_attention",
     .facts = {kReturnsScratch, kHalfOnly},
     .stand_in = PortableOp::kAttention},
    {.name = "_scaled_dot_product_flash_attention_backward",
     .facts = {kHalfOnly}},
    {.name = "_scaled_dot_product_flash_attention_for_cpu",
     .facts = {kReturnsScratch}},
    {.name = "_scaled_dot_product_fused_attention_overrideable",
     .facts = {kReturnsScratch}},

    // Losses.
    {.name = "nll_loss_forward",
     .facts = {kDiscards, kAssertsOnIndices},
     .indexing = Indexing::kByClass},
    {.name = "nll_loss2d_forward",
     .facts = {kReturnsScratch, kDiscards, kAssertsOnIndices},
     .indexing = Indexing::kByClass},
    {.name = "nll_loss_backward", .facts = {kDiscards}},
    {.name = "nll_loss2d_backward", .facts = {kDiscards}},
    {.name = "multi_margin_loss",
     .facts = {kAssertsOnIndices},
     .indexing = Indexing::kByClass},
    {.name = "multilabel_margin_loss_forward", .facts = {kMayAssert}},
    {.name = "binary_cross_entropy", .facts = {kAssertsOnValues}},
    {.name = "_ctc_loss", .facts = {kReturnsScratch, kHasPoles, kMayAssert}},

    // Optimizers, GradScaler and checks.
    {.name = "_fused_adam", .facts = {kParallelLists, kHasPoles}},
    {.name = "_fused_adamw", .facts = {kParallelLists, kHasPoles}},
    {.name = "_fused_adagrad", .facts = {kParallelLists, kHasPoles}},
    {.name = "_fused_sgd", .facts = {kParallelLists}},
    {.name = "_amp_foreach_non_finite_check_and_unscale",
     .facts = {kParallelLists, kUnscales},
     .passes_on = Args(0)},
    {.name = "_amp_update_scale", .facts = {kUpdatesScale}},
    {.name = "_assert_async", .facts = {kOnlyChecks, kMayAssert}},
};

}  // namespace
}  // namespace op_table

absl::Span<const OpRow> OpRows() { return op_table::kRows; }

OpRow RowOf(absl::string_view stem) {
  static const auto& by_name = *[] {
    auto* rows = new absl::flat_hash_map<absl::string_view, const OpRow*>;
    for (const OpRow& row : OpRows()) rows->emplace(row.name, &row);
    return rows;
  }();
  const auto find = [](absl::string_view name) {
    const auto found = by_name.find(name);
    return found == by_name.end() ? OpRow() : *found->second;
  };
  const size_t colons = stem.find("::");
  const absl::string_view space =
      colons == absl::string_view::npos ? "aten" : stem.substr(0, colons);
  OpRow row = find(stem);
  row.facts.Add(find(absl::StrCat(space, "::*")).facts);
  return row;
}

}  // namespace nanhound
