// What each kernel on the hook's key needs, to trace an op and to pass it on.
#ifndef NANHOUND_TRACER_HOOK_REDISPATCH_H_
#define NANHOUND_TRACER_HOOK_REDISPATCH_H_

#include <c10/core/impl/LocalDispatchKeySet.h>

#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <utility>

#include "tracer/hook/dispatch_key.h"
#include "tracer/site/thread_state.h"
#include "tracer/tracer.h"

namespace nanhound {

inline constexpr c10::DispatchKeySet kBelowHook(c10::DispatchKeySet::FULL_AFTER,
                                                kHookKey);

// Null if this call of an op must run untouched.
std::shared_ptr<Tracer> TracerFor(c10::DispatchKeySet keys,
                                  const ThreadState& thread);

std::string MessageOf(const std::exception& error);

// While an op's kernel runs. The ops that it calls are its own business.
class RunningOp {
 public:
  RunningOp(ThreadState* thread, uint64_t sequence)
      : thread_(thread), outer_(std::exchange(thread->running_op, sequence)) {}
  RunningOp(const RunningOp&) = delete;
  RunningOp& operator=(const RunningOp&) = delete;
  ~RunningOp() { thread_->running_op = outer_; }

 private:
  const c10::impl::ExcludeDispatchKeyGuard unhooked_{kHookKey};
  ThreadState* const thread_;
  const uint64_t outer_;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_HOOK_REDISPATCH_H_
