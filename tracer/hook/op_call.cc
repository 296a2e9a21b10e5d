#include "tracer/hook/op_call.h"

#include <c10/core/impl/LocalDispatchKeySet.h>

#include <cmath>
#include <exception>
#include <memory>
#include <stdexcept>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "tracer/base/cpython.h"
#include "tracer/base/device.h"
#include "tracer/base/op_cache.h"
#include "tracer/hook/cpp_steps.h"
#include "tracer/site/thread_state.h"
#include "tracer/tape/tensor_facts.h"
#include "tracer/tracer.h"

namespace nanhound {
namespace {

// Torch excludes every key above Python while such a handler runs.
bool InTorchDispatch() {
  return c10::impl::tls_is_dispatch_key_excluded(
      c10::DispatchKey::PythonTLSSnapshot);
}

// One call of an op, on its way through the hook.
class Call {
 public:
  Call(const OpTraits* kind, Arguments arguments, ThreadState* thread,
       OpRunner run)
      : kind_(kind), arguments_(arguments), thread_(thread), run_(run) {}

  void Trace(Session& session) {
    const OpInfo::Type type = kind_->info.type();
    session.tracer().CountOps(1 + std::exchange(thread_->uncounted_views, 0));
    if (type == OpInfo::Type::kView) return TraceView(session);
    OpContext context = CaptureContext(kind_, *thread_);
    if (!ProcessRunsPython() && context.phase != pb::BACKWARD)
      FollowNativeLoop(session, arguments_, &context);
    if (type == OpInfo::Type::kAllocation) {
      return TraceAllocation(session, context);
    }
    if (!TraceCompute(session, context, /*first_try=*/true))
      TraceCompute(session, context, /*first_try=*/false);
  }

 private:
  void Run(uint64_t sequence = kUnloggedOp, FixApplier* fixer = nullptr) {
    const RunningOp running(thread_, sequence);
    outcome_ = run_(fixer);
  }

  [[gnu::noinline]] void TraceView(Session& session) {
    NoteAutogradNode(*kind_, *thread_);
    // record_stream(): freeing the tensor will use that stream.
    if (arguments_.size() == 2 && arguments_[1].isStream() &&
        IsExternal(arguments_[1].toStream()) && AllPlain()) {
      session.LetGo(arguments_[0].toTensor().storage(), /*for_good=*/true);
    }
    if (kind_->reads_out) session.tracer().BeforeRead();
    try {
      Run();
    } catch (const std::exception& error) {
      TracedCall call{CaptureContext(kind_), arguments_};
      ReportFailure(session, call, error);
      throw;
    }
    if (kind_->reads_out && !thread_->graph) TraceRead(session);
  }

  void TraceRead(Session& session) {
    // A finite number, or a verdict of "equal", shows that floats are fine.
    const c10::IValue& result = outcome_.results[0];
    const bool floats_are_fine = result.isDouble()
                                     ? std::isfinite(result.toDouble())
                                     : result.isBool() && result.toBool();
    for (const c10::IValue& argument : arguments_) {
      ForEachTensor(argument, [&](const at::Tensor& tensor, int) {
        if (floats_are_fine && tensor.is_floating_point()) return;
        session.Check(CaptureContext(nullptr), tensor, {pb::Damage::ESCAPE},
                      {});
      });
    }
  }

  [[gnu::noinline]] void TraceAllocation(Session& session,
                                         const OpContext& context) {
    try {
      Run();
    } catch (const std::exception& error) {
      TracedCall call{context, arguments_};
      if (!IsOutOfMemory(error) || !session.ReleaseForRetry(call)) throw;
      Run();
    }
    session.NoteAllocation(context, outcome_.results);
  }

  // False if it ran out of memory, and should be tried again.
  bool TraceCompute(Session& session, const OpContext& context,
                    bool first_try) {
    Tracer& tracer = session.tracer();
    const OpInfo& info = kind_->info;
    FixApplier* fixer = tracer.fixer();
    if (fixer && (info.type() != OpInfo::Type::kCompute || !AllPlain() ||
                  !fixer->Promotes(context, arguments_))) {
      fixer = nullptr;
    }
    TracedCall call{.context = context,
                    .arguments = arguments_,
                    .activity = thread_->activity,
                    .promoted = fixer != nullptr,
                    .may_copy = first_try};
    const absl::Cleanup discard = [&] {
      if (call.op) tracer.Discard(call);
    };
    session.Begin(call);
    if (Tracer::incident_due()) RaiseIfAllowed(tracer);

    try {
      const bool may_assert = call.op && kind_->asserts != Asserts::kNever;
      Run(may_assert ? call.op->sequence : kUnloggedOp, fixer);
    } catch (const std::exception& error) {
      if (!IsOutOfMemory(error)) {
        ReportFailure(session, call, error);
        throw;
      }
      // An op allocates before it writes, but a list of ops may be half done.
      const bool can_retry =
          first_try && info.type() == OpInfo::Type::kCompute &&
          (!info.may_write() || (info.is_aten() && !info.is_foreach()));
      if (session.ReleaseForRetry(call) && can_retry) return false;
      // Its inputs are not recorded, or the tape would keep alive what the
      // program is about to free in order to recover.
      call.arguments = {};
      ReportFailure(session, call, error);
      throw;
    }
    call.promoted = outcome_.promoted;
    session.End(call, outcome_.results);
    if (context.own.module == 0 && tracer.has_batches())
      tracer.NoteBatchUse(call, outcome_.results);
    return true;
  }

  [[gnu::noinline]] bool AllPlain() const {
    const std::vector<at::Tensor> tensors = TensorsOf(arguments_);
    return std::all_of(tensors.begin(), tensors.end(), IsPlain);
  }

  // The one exception that the tracer lets into the program. Code in a
  // __torch_dispatch__ might take it for the op's own error, as would the code
  // that opens a compiled graph. And a collective
  // that is not joined leaves the other ranks hanging.
  [[gnu::cold]] void RaiseIfAllowed(Tracer& tracer) {
    if (!(thread_->trains || InBackward()) || InTorchDispatch() ||
        thread_->graph || tracer.IsPaused() ||
        kind_->info.type() == OpInfo::Type::kCollective ||
        std::uncaught_exceptions() > 0) {
      return;
    }
    if (const auto incident = tracer.TakeIncident()) {
      throw std::runtime_error(*incident);
    }
  }

  const OpTraits* const kind_;
  const Arguments arguments_;
  ThreadState* const thread_;
  const OpRunner run_;
  OpOutcome outcome_;
};

class BoxedKernel : public c10::OperatorKernel {
 public:
  explicit BoxedKernel(NextKernel next) : next_(std::move(next)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  Stack* stack) {
    const auto pass_on = [&](Stack* given) {
      next_.CallBoxed(op, keys, given);
    };
    ThreadState& thread = ThisThread();
    if (IsInnerCall(thread)) return pass_on(stack);
    const std::shared_ptr<Session> session = SessionFor(keys, thread);
    const OpTraits* kind = session ? &TraitsOf(op) : nullptr;
    if (kind && kind->info.type() == OpInfo::Type::kComposite)
      return pass_on(stack);
    if (!kind || kind->info.schema().is_vararg() ||
        kind->info.schema().is_varret()) {
      const RunningOp running(&thread, kUnloggedOp);
      return pass_on(stack);
    }
    if (IsIgnored(*session, *kind, thread))
      return RunIgnored(*session, *kind, thread, [&] { pass_on(stack); });
    const c10::FunctionSchema& schema = kind->info.schema();
    // The kernel consumes the stack, even when it throws.
    const size_t base = stack->size() - schema.arguments().size();
    const c10::SmallVector<c10::IValue, 12> arguments(stack->begin() + base,
                                                      stack->end());
    bool has_run = false;
    TraceCall(*session, *kind, arguments, thread, [&](FixApplier* fixer) {
      if (std::exchange(has_run, true)) {
        stack->resize(base);
        stack->insert(stack->end(), arguments.begin(), arguments.end());
      }
      OpOutcome outcome;
      if (fixer == nullptr) {
        pass_on(stack);
      } else {
        outcome.promoted = fixer->Run(kind->info, stack, pass_on);
      }
      outcome.results =
          Arguments(*stack).slice(stack->size() - schema.returns().size());
      return outcome;
    });
  }

 private:
  const NextKernel next_;
};

}  // namespace

void TraceCall(Session& session, const OpTraits& kind, Arguments arguments,
               ThreadState& thread, OpRunner run) {
  Call(&kind, arguments, &thread, run).Trace(session);
}

c10::KernelFunction BoxedKernelFor(NextKernel next) {
  return c10::KernelFunction::makeFromBoxedFunctor(
      std::make_unique<BoxedKernel>(std::move(next)));
}

}  // namespace nanhound
