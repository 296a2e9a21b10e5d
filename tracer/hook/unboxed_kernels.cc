#include "tracer/hook/unboxed_kernels.h"

#include <ATen/SequenceNumber.h>
#include <ATen/ops/_amp_foreach_non_finite_check_and_unscale_ops.h>
#include <ATen/ops/_convolution_ops.h>
#include <ATen/ops/_cudnn_attention_backward_ops.h>
#include <ATen/ops/_cudnn_attention_forward_ops.h>
#include <ATen/ops/_embedding_bag_backward_ops.h>
#include <ATen/ops/_embedding_bag_ops.h>
#include <ATen/ops/_foreach_add_ops.h>
#include <ATen/ops/_foreach_addcdiv_ops.h>
#include <ATen/ops/_foreach_addcmul_ops.h>
#include <ATen/ops/_foreach_div_ops.h>
#include <ATen/ops/_foreach_mul_ops.h>
#include <ATen/ops/_foreach_norm_ops.h>
#include <ATen/ops/_foreach_sqrt_ops.h>
#include <ATen/ops/_fused_adamw_ops.h>
#include <ATen/ops/_index_put_impl_ops.h>
#include <ATen/ops/_local_scalar_dense_ops.h>
#include <ATen/ops/_reshape_alias_ops.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention_backward_ops.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention_ops.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention_ops.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_ops.h>
#include <ATen/ops/_softmax_ops.h>
#include <ATen/ops/_sparse_coo_tensor_with_dims_and_tensors_ops.h>
#include <ATen/ops/_to_copy_ops.h>
#include <ATen/ops/add_ops.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/addr_ops.h>
#include <ATen/ops/arange_ops.h>
#include <ATen/ops/as_strided_ops.h>
#include <ATen/ops/binary_cross_entropy_with_logits_ops.h>
#include <ATen/ops/cat_ops.h>
#include <ATen/ops/clamp_ops.h>
#include <ATen/ops/clone_ops.h>
#include <ATen/ops/convolution_backward_ops.h>
#include <ATen/ops/convolution_ops.h>
#include <ATen/ops/copy_ops.h>
#include <ATen/ops/cudnn_batch_norm_backward_ops.h>
#include <ATen/ops/cudnn_batch_norm_ops.h>
#include <ATen/ops/cudnn_convolution_ops.h>
#include <ATen/ops/empty_like_ops.h>
#include <ATen/ops/empty_ops.h>
#include <ATen/ops/empty_strided_ops.h>
#include <ATen/ops/expand_ops.h>
#include <ATen/ops/fill_ops.h>
#include <ATen/ops/gelu_backward_ops.h>
#include <ATen/ops/gelu_ops.h>
#include <ATen/ops/index_add_ops.h>
#include <ATen/ops/index_ops.h>
#include <ATen/ops/index_put_ops.h>
#include <ATen/ops/index_select_ops.h>
#include <ATen/ops/is_coalesced_ops.h>
#include <ATen/ops/mean_ops.h>
#include <ATen/ops/mul_ops.h>
#include <ATen/ops/native_dropout_backward_ops.h>
#include <ATen/ops/native_dropout_ops.h>
#include <ATen/ops/native_layer_norm_backward_ops.h>
#include <ATen/ops/native_layer_norm_ops.h>
#include <ATen/ops/neg_ops.h>
#include <ATen/ops/new_empty_strided_ops.h>
#include <ATen/ops/permute_ops.h>
#include <ATen/ops/resize_ops.h>
#include <ATen/ops/scalar_tensor_ops.h>
#include <ATen/ops/select_ops.h>
#include <ATen/ops/slice_ops.h>
#include <ATen/ops/sparse_dim_ops.h>
#include <ATen/ops/split_ops.h>
#include <ATen/ops/stack_ops.h>
#include <ATen/ops/sum_ops.h>
#include <ATen/ops/transpose_ops.h>
#include <ATen/ops/unbind_ops.h>
#include <ATen/ops/unsqueeze_ops.h>
#include <ATen/ops/view_ops.h>
#include <ATen/ops/where_ops.h>
#include <ATen/ops/zero_ops.h>
#include <ATen/ops/zeros_ops.h>

#include <atomic>
#include <memory>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "tracer/base/op_cache.h"
#include "tracer/hook/borrowed_values.h"
#include "tracer/hook/op_call.h"

namespace nanhound {
namespace {

// How a call that is no inner one is to be run, whatever its signature.
struct Route {
  enum Way { kUntouched, kComposite, kIgnored, kFixed, kTraced };

  [[gnu::noinline]] Route(const OpTraits& kind, ThreadState& thread,
                          c10::DispatchKeySet keys)
      : session(SessionFor(keys, thread)),
        way(!session                                       ? kUntouched
            : kind.info.type() == OpInfo::Type::kComposite ? kComposite
            : IsIgnored(*session, kind, thread)            ? kIgnored
            : session->tracer().fixer() != nullptr         ? kFixed
                                                           : kTraced) {}
  [[gnu::noinline]] ~Route() = default;

  const std::shared_ptr<Session> session;
  const Way way;
};

[[gnu::noinline]] void NoteView(const OpTraits& kind, ThreadState& thread,
                                c10::DispatchKeySet keys) {
  if (!keys.has_backend(c10::BackendComponent::MetaBit)) CountView(thread);
  if (at::sequence_number::peek() != thread.nodes_seen &&
      SessionFor(keys, thread))
    NoteAutogradNode(kind, thread);
}

template <typename Signature>
class UnboxedKernel;

template <typename Result, typename... Args>
class UnboxedKernel<Result(Args...)> : public c10::OperatorKernel {
 public:
  // It throws unless the op has this signature.
  static c10::KernelFunction For(const c10::OperatorHandle& op,
                                 const NextKernel& next) {
    return c10::KernelFunction::makeFromUnboxedFunctor<false, UnboxedKernel>(
        std::make_unique<UnboxedKernel>(op, next));
  }

  UnboxedKernel(const c10::OperatorHandle& op, NextKernel next)
      : op_(op.typed<Result(Args...)>()), next_(std::move(next)) {}

  Result operator()(c10::DispatchKeySet keys, Args... args) {
    ThreadState& thread = ThisThread();
    if (IsInnerCall(thread)) return PassOn(keys, args...);
    const OpTraits& kind = Kind();
    return is_view_.load(std::memory_order_relaxed)
               ? RunView(kind, thread, keys, args...)
               : Trace(kind, thread, keys, args...);
  }

 private:
  // Most ops are never called, and working out their traits would slow the
  // start.
  [[gnu::always_inline]] const OpTraits& Kind() {
    const OpTraits* known = kind_.load(std::memory_order_acquire);
    return known != nullptr ? *known : FindKind();
  }

  [[gnu::cold, gnu::noinline]] const OpTraits& FindKind() {
    const OpTraits& kind = TraitsOf(op_);
    is_view_ = kind.info.type() == OpInfo::Type::kView && !kind.reads_out;
    return *(kind_ = &kind);
  }

  [[gnu::noinline]] Result PassOn(c10::DispatchKeySet keys,
                                  const Args&... args) const {
    const auto [kernel, next_keys] = next_.For(keys);
    return kernel->template call<Result, Args...>(op_, next_keys,
                                                  static_cast<Args>(args)...);
  }

  [[gnu::cold, gnu::noinline]] Result RunBoxed(c10::DispatchKeySet keys,
                                               const Args&... args) const {
    return BoxedKernelFor(next_).call<Result, Args...>(op_, keys, args...);
  }

  // Half of a model's ops are views, and most of those need no session.
  [[gnu::noinline]] Result RunView(const OpTraits& kind, ThreadState& thread,
                                   c10::DispatchKeySet keys,
                                   const Args&... args) const {
    NoteView(kind, thread, keys);
    try {
      const RunningOp running(&thread, kUnloggedOp);
      return PassOn(keys, args...);
    } catch (const std::exception& error) {
      if (const std::shared_ptr<Session> session = SessionFor(keys, thread)) {
        BorrowedValues arguments;
        (arguments.Add(args), ...);
        TracedCall call{CaptureContext(&kind), arguments.all()};
        session->tracer().CountOps(std::exchange(thread.uncounted_views, 0));
        ReportFailure(*session, call, error);
      }
      throw;
    }
  }

  [[gnu::noinline]] Result RunUntraced(const Route& route, const OpTraits& kind,
                                       ThreadState& thread,
                                       c10::DispatchKeySet keys,
                                       const Args&... args) const {
    if (route.way == Route::kIgnored) {
      return RunIgnored(*route.session, kind, thread,
                        [&]() -> Result { return PassOn(keys, args...); });
    }
    // A fix changes the dtypes of arguments, which takes a stack.
    if (route.way == Route::kFixed) return RunBoxed(keys, args...);
    if (route.way == Route::kComposite) return PassOn(keys, args...);
    const RunningOp running(&thread, kUnloggedOp);
    return PassOn(keys, args...);
  }

  [[gnu::noinline]] Result Trace(const OpTraits& kind, ThreadState& thread,
                                 c10::DispatchKeySet keys,
                                 const Args&... args) const {
    static_assert(sizeof...(Args) <= BorrowedValues::kMost);
    const Route route(kind, thread, keys);
    if (route.way != Route::kTraced) [[unlikely]]
      return RunUntraced(route, kind, thread, keys, args...);
    BorrowedValues arguments;
    (arguments.Add(args), ...);
    if constexpr (std::is_void_v<Result>) {
      TraceCall(*route.session, kind, arguments.all(), thread,
                [&](FixApplier*) {
                  PassOn(keys, args...);
                  return OpOutcome();
                });
    } else {
      // The tuple lets it be a reference.
      std::optional<std::tuple<Result>> result;
      BorrowedValues results;
      TraceCall(
          *route.session, kind, arguments.all(), thread, [&](FixApplier*) {
            results.Add(std::get<0>(result.emplace(PassOn(keys, args...))));
            return OpOutcome{results.all()};
          });
      return std::get<0>(*std::move(result));
    }
  }

  const c10::TypedOperatorHandle<Result(Args...)> op_;
  const NextKernel next_;
  std::atomic<const OpTraits*> kind_ = nullptr;
  std::atomic<bool> is_view_ = false;
};

// Ops that agree in this have the same signature in C++, with few exceptions.
std::string TypesOf(const c10::FunctionSchema& schema) {
  std::string types;
  for (const auto* values : {&schema.arguments(), &schema.returns()}) {
    for (const c10::Argument& value : *values) {
      const std::string type = value.real_type()->str();
      // C++ has several types for each of these, but not in optimizers' ops.
      if (values == &schema.arguments() &&
          !absl::StartsWith(schema.name(), "aten::_foreach_") &&
          (type == "Tensor[]" || type == "bool[]")) {
        return c10::toString(schema.operator_name());
      }
      const c10::AliasInfo* alias = value.alias_info();
      absl::StrAppend(&types, type, alias && alias->isWrite() ? "!," : ",");
    }
    types += ";";
  }
  return types;
}

using MakeKernel = c10::KernelFunction (*)(const c10::OperatorHandle&,
                                           const NextKernel&);
using KernelsByTypes = absl::flat_hash_map<std::string, MakeKernel>;

// `Aten` are among at::_ops, and each stands for all ops of its signature.
template <typename... Aten>
KernelsByTypes* KernelsLike() {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  return new KernelsByTypes{
      {TypesOf(dispatcher.findSchemaOrThrow(Aten::name, Aten::overload_name)
                   .schema()),
       &UnboxedKernel<typename Aten::schema>::For}...};
}

}  // namespace

std::optional<c10::KernelFunction> UnboxedKernelFor(
    const c10::OperatorHandle& op, const NextKernel& next) {
  namespace ops = at::_ops;
  // addr_out is not here for speed: addr_ calls it, and it tells that call by
  // the addresses of its arguments, which boxing changes.
  static const KernelsByTypes& kernels = *KernelsLike<
      ops::_amp_foreach_non_finite_check_and_unscale_, ops::_foreach_add__List,
      ops::_foreach_add__Scalar, ops::_foreach_add__Tensor,
      ops::_foreach_addcdiv__ScalarList, ops::_foreach_addcmul__Scalar,
      ops::_foreach_div__ScalarList, ops::_foreach_mul__Tensor,
      ops::_foreach_norm_Scalar, ops::_foreach_sqrt, ops::_fused_adamw_,
      ops::index_Tensor, ops::add_out, ops::arange_start_out, ops::index_add_,
      ops::index_select, ops::is_coalesced, ops::mul_out, ops::neg_out,
      ops::new_empty_strided, ops::scalar_tensor, ops::sparse_dim, ops::sum,
      ops::_sparse_coo_tensor_with_dims_and_tensors, ops::stack,
      ops::unbind_int, ops::zeros, ops::_local_scalar_dense,
      ops::_reshape_alias, ops::_softmax, ops::_to_copy, ops::add_Tensor,
      ops::add__Tensor, ops::addmm, ops::addr_out, ops::as_strided,
      ops::as_strided_, ops::cat, ops::clamp, ops::clone, ops::convolution,
      ops::convolution_backward, ops::copy_, ops::cudnn_batch_norm,
      ops::cudnn_batch_norm_backward, ops::empty_like, ops::empty_memory_format,
      ops::empty_strided, ops::expand, ops::fill__Scalar, ops::gelu,
      ops::gelu_backward, ops::mean_dim, ops::mul_Scalar, ops::mul_Tensor,
      ops::mul__Tensor, ops::native_dropout, ops::native_dropout_backward,
      ops::native_layer_norm, ops::native_layer_norm_backward, ops::neg,
      ops::permute, ops::resize_, ops::select_int, ops::slice_Tensor,
      ops::split_Tensor, ops::transpose_int, ops::unsqueeze, ops::view,
      ops::_embedding_bag, ops::_embedding_bag_backward, ops::arange_start_step,
      ops::binary_cross_entropy_with_logits, ops::where_self, ops::zero_,
      ops::_convolution, ops::cudnn_convolution, ops::index_put_,
      ops::_index_put_impl_, ops::_cudnn_attention_forward,
      ops::_cudnn_attention_backward,
      ops::_scaled_dot_product_cudnn_attention_backward,
      ops::_scaled_dot_product_cudnn_attention,
      ops::_scaled_dot_product_efficient_attention,
      ops::_scaled_dot_product_flash_attention>();
  const auto found = kernels.find(TypesOf(op.schema()));
  if (found == kernels.end()) return std::nullopt;
  try {
    return found->second(op, next);
  } catch (const c10::Error&) {
    return std::nullopt;
  }
}

}  // namespace nanhound
