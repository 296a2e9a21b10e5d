#ifndef NANHOUND_TRACER_HOOK_OP_CALL_H_
#define NANHOUND_TRACER_HOOK_OP_CALL_H_

#include "absl/status/status.h"

namespace nanhound {

// Registers the dispatcher fallback, once and for good. It fails if another
// library has the key. With no active Tracer, the fallback only passes ops on.
absl::Status InstallHook();

// Sends the calling thread's ops through the fallback, for good: switching the
// key off again would make torch.compile recompile. Requires InstallHook().
void HookThisThread();

}  // namespace nanhound

#endif  // NANHOUND_TRACER_HOOK_OP_CALL_H_
