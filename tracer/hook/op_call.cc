#include "tracer/hook/op_call.h"

#include <c10/core/impl/LocalDispatchKeySet.h>

#include <cmath>
#include <exception>
#include <memory>
#include <stdexcept>
#include <utility>

#include "absl/cleanup/cleanup.h"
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
  Call(const c10::OperatorHandle& op, const NextKernel& next,
       c10::DispatchKeySet keys, Stack* stack, ThreadState* thread)
      : op_(op), next_(next), keys_(keys), stack_(stack), thread_(thread) {}

  void PassOn() { next_.CallBoxed(op_, keys_, stack_); }

  void Run(uint64_t sequence = kUnloggedOp, FixApplier* fixer = nullptr) {
    const RunningOp running(thread_, sequence);
    if (fixer == nullptr) return PassOn();
    promoted_ = fixer->Run(kind_->info, stack_, [&](Stack* stack) {
      next_.CallBoxed(op_, keys_, stack);
    });
  }

  void Trace(Session& session) {
    kind_ = &TraitsOf(op_);
    const OpInfo& info = kind_->info;
    if (info.type() == OpInfo::Type::kComposite) return PassOn();
    if (info.schema().is_vararg() || info.schema().is_varret()) return Run();
    // The kernel consumes the stack, even when it throws.
    arguments_.assign(stack_->end() - info.schema().arguments().size(),
                      stack_->end());
    session.tracer().CountOp();
    if (info.type() == OpInfo::Type::kView) return TraceView(session);
    OpContext context = CaptureContext(kind_);
    FollowNativeLoop(session, arguments_, &context);
    if (info.type() == OpInfo::Type::kAllocation) {
      return TraceAllocation(session, context);
    }
    if (!TraceCompute(session, context, /*first_try=*/true)) {
      TraceCompute(session, context, /*first_try=*/false);
    }
  }

 private:
  Arguments Results() const {
    const size_t count = kind_->info.schema().returns().size();
    return Arguments(*stack_).slice(stack_->size() - count);
  }

  void TraceView(Session& session) {
    NoteAutogradNode(*kind_);
    // record_stream(): freeing the tensor will use that stream.
    if (arguments_.size() == 2 && arguments_[1].isStream() &&
        IsExternal(arguments_[1].toStream()) && AllPlain()) {
      session.LetGo(arguments_[0].toTensor().storage(), /*for_good=*/true);
    }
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
    const c10::IValue& result = Results()[0];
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

  void TraceAllocation(Session& session, const OpContext& context) {
    const size_t base = stack_->size() - arguments_.size();
    try {
      Run();
    } catch (const std::exception& error) {
      TracedCall call{context, arguments_};
      if (!IsOutOfMemory(error) || !session.ReleaseForRetry(call)) throw;
      RestoreStack(base);
      Run();
    }
    session.NoteAllocation(context, Results());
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
    const absl::Cleanup discard = [&] { tracer.Discard(call); };
    session.Begin(call);
    RaiseIfDue(tracer);

    const size_t base = stack_->size() - arguments_.size();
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
      if (session.ReleaseForRetry(call) && can_retry) {
        RestoreStack(base);
        return false;
      }
      // Its inputs are not recorded, or the tape would keep alive what the
      // program is about to free in order to recover.
      call.arguments = {};
      ReportFailure(session, call, error);
      throw;
    }
    call.promoted = promoted_;
    session.End(call, Results());
    if (kind_->casts && context.own.module == 0 && tracer.has_batches() &&
        arguments_[0].toTensor().is_cpu()) {
      tracer.NoteBatchCopy(arguments_[0].toTensor(), Results()[0].toTensor());
    }
    return true;
  }

  bool AllPlain() const {
    const std::vector<at::Tensor> tensors = TensorsOf(arguments_);
    return std::all_of(tensors.begin(), tensors.end(), IsPlain);
  }

  void RestoreStack(size_t base) {
    stack_->resize(base);
    stack_->insert(stack_->end(), arguments_.begin(), arguments_.end());
  }

  // The one exception that the tracer lets into the program. Code in a
  // __torch_dispatch__ might take it for the op's own error, as would the code
  // that opens a compiled graph. And a collective
  // that is not joined leaves the other ranks hanging.
  void RaiseIfDue(Tracer& tracer) {
    if (!tracer.incident_due() || !(thread_->trains || InBackward()) ||
        InTorchDispatch() || thread_->graph ||
        kind_->info.type() == OpInfo::Type::kCollective ||
        std::uncaught_exceptions() > 0) {
      return;
    }
    if (const auto incident = tracer.TakeIncident()) {
      throw std::runtime_error(*incident);
    }
  }

  const c10::OperatorHandle& op_;
  const NextKernel& next_;
  const c10::DispatchKeySet keys_;
  Stack* const stack_;
  ThreadState* const thread_;
  const OpTraits* kind_ = nullptr;
  c10::SmallVector<c10::IValue, 12> arguments_;
  bool promoted_ = false;
};

class BoxedKernel : public c10::OperatorKernel {
 public:
  explicit BoxedKernel(NextKernel next) : next_(std::move(next)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  Stack* stack) {
    ThreadState& thread = ThisThread();
    if (IsInnerCall(thread)) return next_.CallBoxed(op, keys, stack);
    Call call(op, next_, keys, stack, &thread);
    const std::shared_ptr<Session> session = SessionFor(keys);
    session ? call.Trace(*session) : call.Run();
  }

 private:
  const NextKernel next_;
};

}  // namespace

c10::KernelFunction BoxedKernelFor(NextKernel next) {
  return c10::KernelFunction::makeFromBoxedFunctor(
      std::make_unique<BoxedKernel>(std::move(next)));
}

}  // namespace nanhound
