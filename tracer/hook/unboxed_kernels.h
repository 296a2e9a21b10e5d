// Boxing a call allocates a stack, and each reference to a tensor that Python
// holds takes the GIL. So ops with a common signature get a kernel that takes
// the arguments as they are, and only lends them to TraceCall().
#ifndef NANHOUND_TRACER_HOOK_UNBOXED_KERNELS_H_
#define NANHOUND_TRACER_HOOK_UNBOXED_KERNELS_H_

#include <optional>

#include "tracer/hook/redispatch.h"

namespace nanhound {

// A kernel that does what BoxedKernelFor()'s does, for an op of aten; nothing
// if there is none for its signature.
std::optional<c10::KernelFunction> UnboxedKernelFor(
    const c10::OperatorHandle& op, const NextKernel& next);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_HOOK_UNBOXED_KERNELS_H_
