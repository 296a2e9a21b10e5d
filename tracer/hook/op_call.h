#ifndef NANHOUND_TRACER_HOOK_OP_CALL_H_
#define NANHOUND_TRACER_HOOK_OP_CALL_H_

#include "tracer/hook/redispatch.h"

namespace nanhound {

// The boxed hook. It runs an op with `next`, and tells the active Session
// before and after. It throws what the op throws, or an incident that has
// become due. Any thread may call it.
c10::KernelFunction BoxedKernelFor(NextKernel next);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_HOOK_OP_CALL_H_
