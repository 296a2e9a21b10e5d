#include "tracer/hook/unboxed_kernels.h"

#include <ATen/ops/_local_scalar_dense_ops.h>
#include <ATen/ops/_reshape_alias_ops.h>
#include <ATen/ops/_to_copy_ops.h>
#include <ATen/ops/_unsafe_view_ops.h>
#include <ATen/ops/addr_ops.h>
#include <ATen/ops/alias_ops.h>
#include <ATen/ops/as_strided_ops.h>
#include <ATen/ops/clone_ops.h>
#include <ATen/ops/copy_ops.h>
#include <ATen/ops/detach_ops.h>
#include <ATen/ops/empty_like_ops.h>
#include <ATen/ops/empty_ops.h>
#include <ATen/ops/empty_strided_ops.h>
#include <ATen/ops/expand_ops.h>
#include <ATen/ops/fill_ops.h>
#include <ATen/ops/permute_ops.h>
#include <ATen/ops/resize_ops.h>
#include <ATen/ops/select_ops.h>
#include <ATen/ops/slice_ops.h>
#include <ATen/ops/squeeze_ops.h>
#include <ATen/ops/t_ops.h>
#include <ATen/ops/transpose_ops.h>
#include <ATen/ops/unsqueeze_ops.h>
#include <ATen/ops/view_ops.h>
#include <ATen/ops/zero_ops.h>

#include <memory>
#include <type_traits>
#include <utility>

#include "tracer/base/op_cache.h"
#include "tracer/hook/op_call.h"

namespace nanhound {
namespace {

template <typename Aten, typename Schema = typename Aten::schema>
class UnboxedKernel;

template <typename Aten, typename Result, typename... Args>
class UnboxedKernel<Aten, Result(Args...)> : public c10::OperatorKernel {
 public:
  UnboxedKernel(const c10::OperatorHandle& op, NextKernel next)
      : op_(op),
        traits_(TraitsOf(op)),
        next_(std::move(next)),
        boxed_(BoxedKernelFor(next_)) {}

  Result operator()(c10::DispatchKeySet keys, Args... args) {
    ThreadState& thread = ThisThread();
    if (IsInnerCall(thread)) return PassOn(keys, args...);
    if (traits_.info.type() != OpInfo::Type::kView || traits_.reads_out) {
      return boxed_.call<Result, Args...>(op_, keys, args...);
    }
    const std::shared_ptr<Session> session = SessionFor(keys);
    if (session) {
      session->tracer().CountOp();
      NoteAutogradNode(traits_);
    }
    try {
      const RunningOp running(&thread, kUnloggedOp);
      return PassOn(keys, args...);
    } catch (const std::exception& error) {
      if (session) {
        const Stack arguments = c10::impl::boxArgs<Args...>(args...);
        TracedCall call{CaptureContext(&traits_), arguments};
        ReportFailure(*session, call, error);
      }
      throw;
    }
  }

 private:
  Result PassOn(c10::DispatchKeySet keys, const Args&... args) const {
    return next_.Call<Aten, Result, Args...>(op_, keys, args...);
  }

  const c10::OperatorHandle op_;
  const OpTraits& traits_;
  const NextKernel next_;
  const c10::KernelFunction boxed_;
};

template <typename Aten, typename... Others>
std::optional<c10::KernelFunction> KernelAmong(const c10::OperatorHandle& op,
                                               const NextKernel& next) {
  const c10::OperatorName& name = op.operator_name();
  if (name.name == Aten::name && name.overload_name == Aten::overload_name) {
    return c10::KernelFunction::makeFromUnboxedFunctor<false,
                                                       UnboxedKernel<Aten>>(
        std::make_unique<UnboxedKernel<Aten>>(op, next));
  }
  if constexpr (sizeof...(Others) > 0) return KernelAmong<Others...>(op, next);
  return std::nullopt;
}

}  // namespace

std::optional<c10::KernelFunction> UnboxedKernelFor(
    const c10::OperatorHandle& op, const NextKernel& next) {
  namespace ops = at::_ops;
  return KernelAmong<
      // Views.
      ops::_reshape_alias, ops::_unsafe_view, ops::alias, ops::as_strided,
      ops::detach, ops::expand, ops::permute, ops::select_int,
      ops::slice_Tensor, ops::squeeze_dim, ops::t, ops::transpose_int,
      ops::unsqueeze, ops::view,
      // What kernels call most.
      ops::_local_scalar_dense, ops::_to_copy, ops::as_strided_, ops::clone,
      ops::copy_, ops::empty_like, ops::empty_memory_format, ops::empty_strided,
      ops::fill__Scalar, ops::resize_, ops::zero_,
      // addr_ calls it, and it tells that call by the addresses of its
      // arguments, which boxing changes.
      ops::addr_out>(op, next);
}

}  // namespace nanhound
