#include "tracer/hook/install.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/Exception.h>

#include <exception>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tracer/base/op_cache.h"
#include "tracer/hook/op_call.h"
#include "tracer/hook/redispatch.h"
#include "tracer/hook/unboxed_kernels.h"

namespace nanhound {
namespace {

// The dispatcher has no public way to replace a fallback, or to copy a kernel.
// An explicit instantiation may name private members, so this one hands out
// the two that are needed. A torch that lacks them fails to compile.
auto& FallbacksOf(c10::Dispatcher& dispatcher);
auto& EntryOf(const c10::OperatorHandle& op);

template <auto Fallbacks, auto Definition>
struct PrivateMembers {
  friend auto& FallbacksOf(c10::Dispatcher& dispatcher) {
    return dispatcher.*Fallbacks;
  }
  friend auto& EntryOf(const c10::OperatorHandle& op) {
    return (op.*Definition)->op;
  }
};
template struct PrivateMembers<&c10::Dispatcher::backendFallbackKernels_,
                               &c10::OperatorHandle::operatorDef_>;

// Nothing if the fallback serves the op.
std::optional<c10::KernelFunction> KernelFor(const c10::OperatorHandle& op) {
  // These only mark ranges of time, several times in each optimizer's step.
  if (op.operator_name().getNamespace() == "profiler")
    return c10::KernelFunction::makeFallthrough();
  // Factories and casts have a kernel at the key, which hides the fallback.
  const bool has_own = op.hasKernelForDispatchKey(kHookKey);
  // The ops that a composite calls are traced, so it need not be boxed.
  if (op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
      TraitsOf(op).info.type() == OpInfo::Type::kComposite) {
    if (has_own) return std::nullopt;
    return c10::KernelFunction::makeFallthrough();
  }
  NextKernel next(EntryOf(op));
  if (auto unboxed = UnboxedKernelFor(op, next)) return unboxed;
  if (!has_own) return std::nullopt;
  return BoxedKernelFor(std::move(next));
}

class IgnoreWarnings : public c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

absl::Status Install() {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  auto& fallback = FallbacksOf(
      dispatcher)[c10::getDispatchTableIndexForDispatchKey(kHookKey)];
  if (!fallback.kernel.isFallthrough()) {
    return absl::AlreadyExistsError(
        absl::StrCat("another library intercepts every op: ", fallback.debug));
  }
  // Each op's table keeps the old fallback until it gets ours, so ops that are
  // running on other threads always find a kernel.
  fallback = {};
  new c10::RegistrationHandleRAII(dispatcher.registerFallback(
      kHookKey, BoxedKernelFor(NextKernel()), "nanhound"));

  // Torch warns once of a replaced kernel. That once is left to the program.
  const c10::WarningUtils::WarnAlways every_time;
  IgnoreWarnings ignore;
  const c10::WarningUtils::WarningHandlerGuard quiet(&ignore);
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    // Other libraries may be unloaded, and a kernel would keep their names.
    if (name.getNamespace() != "aten" && name.getNamespace() != "profiler")
      continue;
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (auto kernel = op ? KernelFor(*op) : std::nullopt) {
      new c10::RegistrationHandleRAII(
          dispatcher.registerImpl(name, kHookKey, *std::move(kernel),
                                  std::nullopt, nullptr, "nanhound"));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status InstallHook() {
  static const absl::Status& status = *new absl::Status([] {
    try {
      return Install();
    } catch (const std::exception& error) {
      return absl::InternalError(MessageOf(error));
    }
  }());
  return status;
}

}  // namespace nanhound
