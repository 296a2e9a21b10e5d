#include "tracer/hook/view_kernels.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_reshape_alias_ops.h>
#include <ATen/ops/_unsafe_view_ops.h>
#include <ATen/ops/as_strided_ops.h>
#include <ATen/ops/detach_ops.h>
#include <ATen/ops/expand_ops.h>
#include <ATen/ops/permute_ops.h>
#include <ATen/ops/select_ops.h>
#include <ATen/ops/slice_ops.h>
#include <ATen/ops/t_ops.h>
#include <ATen/ops/transpose_ops.h>
#include <ATen/ops/unsqueeze_ops.h>
#include <ATen/ops/view_ops.h>

#include "tracer/base/op_cache.h"
#include "tracer/hook/redispatch.h"

namespace nanhound {
namespace {

template <typename View, typename Schema = typename View::schema>
struct ViewKernel;

template <typename View, typename... Rest>
struct ViewKernel<View, at::Tensor(const at::Tensor&, Rest...)> {
  static inline const OpTraits* kind = nullptr;

  static at::Tensor Run(c10::DispatchKeySet keys, const at::Tensor& self,
                        Rest... rest) {
    ThreadState& thread = ThisThread();
    const std::shared_ptr<Tracer> tracer =
        self.key_set().has(c10::DispatchKey::Python) ? nullptr
                                                     : TracerFor(keys, thread);
    if (tracer) {
      tracer->CountOp();
      NoteAutogradNode(*kind);
    }
    try {
      const RunningOp running(&thread, kUnloggedOp);
      return View::redispatch(keys & kBelowHook, self, rest...);
    } catch (const std::exception& error) {
      if (tracer) {
        tracer->Fail(nullptr, CaptureContext(kind), Stack{self, rest...},
                     MessageOf(error));
      }
      throw;
    }
  }

  static void Register() {
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    const c10::OperatorHandle op =
        dispatcher.findSchemaOrThrow(View::name, View::overload_name);
    kind = &TraitsOf(op);
    new c10::RegistrationHandleRAII(dispatcher.registerImpl(
        op.operator_name(), kHookKey,
        c10::KernelFunction::makeFromUnboxedFunction(TORCH_FN(Run)),
        std::nullopt, nullptr, "nanhound"));
  }
};

template <typename... Views>
void RegisterViews() {
  (ViewKernel<Views>::Register(), ...);
}

}  // namespace

void RegisterViewKernels() {
  namespace ops = at::_ops;
  RegisterViews<ops::_reshape_alias, ops::_unsafe_view, ops::as_strided,
                ops::detach, ops::expand, ops::permute, ops::select_int,
                ops::slice_Tensor, ops::t, ops::transpose_int, ops::unsqueeze,
                ops::view>();
}

}  // namespace nanhound
