#include "tracer/hook/redispatch.h"

#include <ATen/Parallel.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <pthread.h>

#include <optional>

#include "absl/strings/match.h"
#include "tracer/base/cpython.h"
#include "tracer/hook/active_session.h"

namespace nanhound {
namespace {

// Gloo finishes a collective on threads of its own, whose ops are inner calls
// of that collective. The program's callbacks run there too, but in Python.
bool FinishesCollective(ThreadState& thread) {
  if (!thread.is_gloos) [[unlikely]] {
    char name[16] = {};
    pthread_getname_np(pthread_self(), name, sizeof(name));
    thread.is_gloos = absl::StartsWith(name, "pt_gloo");
  }
  return *thread.is_gloos && !ThreadRunsPython();
}

// torch.tensor() fills an empty tensor with no op, so its ops would seem to
// read uninitialised memory. It excludes DeferredInit meanwhile, and then hands
// the result in with lift_fresh. A __torch_dispatch__ excludes that key too,
// along with all others above Python.
bool BuildsTensorFromData() {
  const c10::DispatchKeySet excluded =
      c10::impl::tls_local_dispatch_key_set().excluded_;
  return excluded.has(c10::DispatchKey::DeferredInit) &&
         !excluded.has(c10::DispatchKey::Conjugate);
}

}  // namespace

NextKernel::NextKernel(const c10::impl::OperatorEntry& op) : op_(&op) {
  if (!op.hasKernelForDispatchKey(kHookKey)) return;
  const c10::KernelFunction& own = op.kernelForDispatchKey(kHookKey);
  if (!own.isFallthrough())
    replaced_ = std::make_shared<c10::KernelFunction>(own);
}

// One copy serves every signature, so it stays in the cache.
[[gnu::noinline,
  gnu::flatten]] std::pair<const c10::KernelFunction*, c10::DispatchKeySet>
NextKernel::For(c10::DispatchKeySet keys) const {
  if (replaced_) return {replaced_.get(), keys};
  return {&op_->lookup(keys & kBelowHook), keys & kBelowHook};
}

std::shared_ptr<Session> SessionFor(c10::DispatchKeySet keys,
                                    ThreadState& thread) {
  // A kernel's worker threads make inner calls too. Ops on meta tensors only
  // work out shapes, as while torch.compile traces a function.
  if (at::in_parallel_region() || FinishesCollective(thread) ||
      BuildsTensorFromData() ||
      keys.has_backend(c10::BackendComponent::MetaBit)) {
    return nullptr;
  }
  std::shared_ptr<Session> session = ActiveSession();
  if (session && session->tracer().IsPaused() && !session->PausedForCapture())
    return nullptr;
  return session;
}

void ReportFailure(Session& session, TracedCall& call,
                   const std::exception& error) {
  call.autocast_enabled = AutocastIsOn();
  session.Fail(call, MessageOf(error));
}

std::string MessageOf(const std::exception& error) {
  const auto* known = dynamic_cast<const c10::Error*>(&error);
  return known ? known->what_without_backtrace() : error.what();
}

}  // namespace nanhound
