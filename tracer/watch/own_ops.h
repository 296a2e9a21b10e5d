#ifndef NANHOUND_TRACER_WATCH_OWN_OPS_H_
#define NANHOUND_TRACER_WATCH_OWN_OPS_H_

#include <ATen/record_function.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <optional>

#include "tracer/site/thread_state.h"

namespace nanhound {

// While it lives, the thread's ops meet no mode, transform or profiler of the
// program's.
class PlainOps {
 public:
  PlainOps() {
    // The guard is slow, and without a profiler it does nothing.
    if (at::hasCallbacks()) unprofiled_.emplace();
  }

 private:
  std::optional<at::DisableRecordFunctionGuard> unprofiled_;
  const c10::impl::ForceDispatchKeyGuard keys_{
      c10::default_included_set,
      c10::default_excluded_set |
          c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

// The same, and they do not meet the hook either. It does not nest,
// so see first that the thread is not `in_watcher`.
class OwnOps {
 public:
  OwnOps() { ThisThread().in_watcher = true; }
  OwnOps(const OwnOps&) = delete;
  OwnOps& operator=(const OwnOps&) = delete;
  ~OwnOps() { ThisThread().in_watcher = false; }

 private:
  const RunningOp unseen_{&ThisThread(), kUnloggedOp};
  const PlainOps plain_;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_WATCH_OWN_OPS_H_
