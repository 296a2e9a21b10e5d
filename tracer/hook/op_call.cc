#include "tracer/hook/op_call.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <exception>
#include <memory>
#include <stdexcept>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "tracer/base/op_cache.h"
#include "tracer/hook/cpp_steps.h"
#include "tracer/hook/dispatch_key.h"
#include "tracer/hook/redispatch.h"
#include "tracer/hook/subclasses.h"
#include "tracer/hook/view_kernels.h"
#include "tracer/site/thread_state.h"
#include "tracer/tape/tensor_facts.h"
#include "tracer/tracer.h"

namespace nanhound {
namespace {

// One call of an op, on its way through the hook.
class Call {
 public:
  Call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack,
       ThreadState* thread)
      : op_(op), keys_(keys & kBelowHook), stack_(stack), thread_(thread) {}

  void PassOn() { op_.redispatchBoxed(keys_, stack_); }

  void Run(uint64_t sequence = kUnloggedOp, FixApplier* fixer = nullptr) {
    const RunningOp running(thread_, sequence);
    if (fixer == nullptr) return PassOn();
    promoted_ = fixer->Run(kind_->info, stack_, [&](Stack* stack) {
      op_.redispatchBoxed(keys_, stack);
    });
  }

  void Trace(Tracer& tracer) {
    kind_ = &TraitsOf(op_);
    const OpInfo& info = kind_->info;
    if (info.type() == OpInfo::Type::kComposite) return PassOn();
    if (info.schema().is_vararg() || info.schema().is_varret()) return Run();
    // The kernel consumes the stack, even when it throws.
    arguments_.assign(stack_->end() - info.schema().arguments().size(),
                      stack_->end());
    if (keys_.has(c10::DispatchKey::Python)) {
      Stack local(arguments_.begin(), arguments_.end());
      if (!SeeThroughSubclasses(info, tracer, &local, &wrapped_)) return Run();
      arguments_.assign(local.begin(), local.end());
    }
    tracer.CountOp();
    if (info.type() == OpInfo::Type::kView) return TraceView(tracer);
    OpContext context = CaptureContext(kind_);
    FollowNativeLoop(tracer, arguments_, &context);
    if (info.type() == OpInfo::Type::kAllocation) {
      return TraceAllocation(tracer, context);
    }
    if (!TraceCompute(tracer, context, /*first_try=*/true)) {
      TraceCompute(tracer, context, /*first_try=*/false);
    }
  }

 private:
  Arguments Results() const {
    const size_t count = kind_->info.schema().returns().size();
    return Arguments(*stack_).slice(stack_->size() - count);
  }

  void TraceView(Tracer& tracer) {
    NoteAutogradNode(*kind_);
    try {
      Run();
    } catch (const std::exception& error) {
      tracer.Fail(nullptr, CaptureContext(kind_), arguments_, MessageOf(error));
      throw;
    }
  }

  void TraceAllocation(Tracer& tracer, const OpContext& context) {
    const size_t base = stack_->size() - arguments_.size();
    try {
      Run();
    } catch (const c10::OutOfMemoryError&) {
      if (!tracer.ReleaseForRetry(nullptr, arguments_)) throw;
      RestoreStack(base);
      Run();
    }
    tracer.NoteAllocation(context, Results());
  }

  // False if it ran out of memory, and should be tried again.
  bool TraceCompute(Tracer& tracer, const OpContext& context, bool first_try) {
    const OpInfo& info = kind_->info;
    FixApplier* fixer = tracer.fixer();
    if (fixer && (info.type() != OpInfo::Type::kCompute || !AllPlain() ||
                  !fixer->Promotes(context, arguments_))) {
      fixer = nullptr;
    }
    Shared<Op> op =
        tracer.Begin(context, arguments_, fixer != nullptr, first_try);
    const absl::Cleanup discard = [&] { tracer.Discard(std::move(op)); };
    RaiseIfDue(tracer);

    const size_t base = stack_->size() - arguments_.size();
    try {
      Run(op && kind_->asserts != Asserts::kNever ? op->sequence : kUnloggedOp,
          fixer);
    } catch (const c10::OutOfMemoryError& error) {
      // An op allocates before it writes, but a list of ops may be half done.
      const bool can_retry =
          first_try && !wrapped_ && info.type() == OpInfo::Type::kCompute &&
          (!info.may_write() || (info.is_aten() && !info.is_foreach()));
      if (tracer.ReleaseForRetry(std::move(op), arguments_) && can_retry) {
        RestoreStack(base);
        return false;
      }
      tracer.Fail(nullptr, context, arguments_, MessageOf(error));
      throw;
    } catch (const std::exception& error) {
      tracer.Fail(std::move(op), context, arguments_, MessageOf(error));
      throw;
    }
    if (!op) return true;
    op->promoted = promoted_;
    Stack unwrapped;
    if (wrapped_) unwrapped = LocalTensors(Results());
    tracer.End(std::move(op), arguments_, wrapped_ ? unwrapped : Results());
    return true;
  }

  bool AllPlain() const {
    const std::vector<at::Tensor> tensors = TensorsOf(arguments_);
    return !wrapped_ && std::all_of(tensors.begin(), tensors.end(), IsPlain);
  }

  void RestoreStack(size_t base) {
    stack_->resize(base);
    stack_->insert(stack_->end(), arguments_.begin(), arguments_.end());
  }

  // The one exception that the tracer lets into the program. It is kept from
  // modes and collectives, where it would be mistaken or leave peers hanging.
  void RaiseIfDue(Tracer& tracer) {
    if (!(thread_->trains || InBackward()) ||
        keys_.has(c10::DispatchKey::Python) ||
        kind_->info.type() == OpInfo::Type::kCollective ||
        std::uncaught_exceptions() > 0) {
      return;
    }
    if (const auto incident = tracer.TakeIncident()) {
      throw std::runtime_error(*incident);
    }
  }

  const c10::OperatorHandle& op_;
  const c10::DispatchKeySet keys_;
  Stack* const stack_;
  ThreadState* const thread_;
  const OpTraits* kind_ = nullptr;
  c10::SmallVector<c10::IValue, 12> arguments_;
  bool wrapped_ = false;  // `arguments_` are the local tensors of subclasses.
  bool promoted_ = false;
};

void Fallback(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
              Stack* stack) {
  ThreadState& thread = ThisThread();
  Call call(op, keys, stack, &thread);
  const std::shared_ptr<Tracer> tracer = TracerFor(keys, thread);
  if (!tracer) return call.Run();
  call.Trace(*tracer);
}

}  // namespace

absl::Status InstallHook() {
  static const absl::Status& status = *new absl::Status([] {
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    // A second fallback on one key would abort the process.
    if (dispatcher.hasBackendFallbackForDispatchKey(kHookKey)) {
      return absl::AlreadyExistsError(
          absl::StrCat("torch or another library uses the dispatch key ",
                       c10::toString(kHookKey)));
    }
    new c10::RegistrationHandleRAII(dispatcher.registerFallback(
        kHookKey, c10::KernelFunction::makeFromBoxedFunction<&Fallback>(),
        "nanhound"));
    RegisterViewKernels();
    return absl::OkStatus();
  }());
  return status;
}

void HookThisThread() {
  c10::impl::tls_set_dispatch_key_included(kHookKey, true);
}

}  // namespace nanhound
