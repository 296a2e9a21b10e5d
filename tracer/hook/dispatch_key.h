#ifndef NANHOUND_TRACER_HOOK_DISPATCH_KEY_H_
#define NANHOUND_TRACER_HOOK_DISPATCH_KEY_H_

#include <c10/core/DispatchKey.h>

namespace nanhound {

// The hook is a fallback on this key, which no tensor carries: threads include
// it. It lies below autograd, autocast and functorch, and above every backend,
// so the hook sees each op with the dtypes that it really runs in. Free-looking
// backend keys such as CustomRNGKeyId would never see copy_ or casts.
inline constexpr c10::DispatchKey kHookKey = c10::DispatchKey::Fake;

}  // namespace nanhound

#endif  // NANHOUND_TRACER_HOOK_DISPATCH_KEY_H_
