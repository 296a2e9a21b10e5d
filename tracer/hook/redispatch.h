// What each kernel of the hook needs, to decide whether to trace an op and to
// pass it on. All of it is thread-safe.
#ifndef NANHOUND_TRACER_HOOK_REDISPATCH_H_
#define NANHOUND_TRACER_HOOK_REDISPATCH_H_

#include <ATen/core/dispatch/Dispatcher.h>

#include <exception>
#include <memory>
#include <string>
#include <utility>

#include "tracer/site/thread_state.h"
#include "tracer/tracer.h"

namespace nanhound {

inline constexpr c10::DispatchKey kHookKey = c10::DispatchKey::BackendSelect;

// What would have run had the hook not been there: the kernel that it replaced,
// or else the backend's.
class NextKernel {
 public:
  // For the fallback, which serves many ops. It can only CallBoxed().
  NextKernel() = default;
  // For one op, before the hook's kernel is registered. The op must stay.
  explicit NextKernel(const c10::impl::OperatorEntry& op);

  void CallBoxed(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                 Stack* stack) const {
    replaced_ ? replaced_->callBoxed(op, keys, stack)
              : op.redispatchBoxed(keys & kBelowHook, stack);
  }

  // The kernel to call, and the keys to call it with.
  std::pair<const c10::KernelFunction*, c10::DispatchKeySet> For(
      c10::DispatchKeySet keys) const;

 private:
  static constexpr c10::DispatchKeySet kBelowHook{
      c10::DispatchKeySet::FULL_AFTER, kHookKey};

  const c10::impl::OperatorEntry* op_ = nullptr;
  std::shared_ptr<const c10::KernelFunction> replaced_;
};

// Whether an op is called by another op's kernel, compiled code or the tracer.
inline bool IsInnerCall(const ThreadState& thread) {
  return thread.running_op != 0 || thread.in_tracer ||
         (thread.graph && !thread.graph->node);
}

// For a call that is no inner one. Null if it must run untouched.
std::shared_ptr<Session> SessionFor(c10::DispatchKeySet keys,
                                    ThreadState& thread);

// For an op that raised, whether or not it was begun.
void ReportFailure(Session& session, TracedCall& call,
                   const std::exception& error);

// Whether the op is an optimizer's that the session has no use for. Its long
// lists of tensors then need not be boxed.
inline bool IsIgnored(Session& session, const OpTraits& kind,
                      const ThreadState& thread) {
  return thread.activity == Activity::kOptimizer && thread.module == 0 &&
         kind.info.type() == OpInfo::Type::kCompute &&
         session.IgnoresUpdate() && !InBackward() &&
         session.tracer().fixer() == nullptr;
}

// Such a session holds no memory that would be worth a second try.
template <typename Run>
decltype(auto) RunIgnored(Session& session, const OpTraits& kind,
                          ThreadState& thread, const Run& run) {
  session.tracer().CountOps(1);
  try {
    const RunningOp running(&thread, kUnloggedOp);
    return run();
  } catch (const std::exception& error) {
    TracedCall call{CaptureContext(&kind)};
    ReportFailure(session, call, error);
    throw;
  }
}

std::string MessageOf(const std::exception& error);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_HOOK_REDISPATCH_H_
