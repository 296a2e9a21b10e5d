// The hook also meets the calls that kernels make, two or three for each op,
// and half of a model's ops are views. Boxing either costs more than running
// it. So the commonest get kernels that box only what goes on the tape.
#ifndef NANHOUND_TRACER_HOOK_UNBOXED_KERNELS_H_
#define NANHOUND_TRACER_HOOK_UNBOXED_KERNELS_H_

#include <optional>

#include "tracer/hook/redispatch.h"

namespace nanhound {

// A kernel that does what BoxedKernelFor()'s does; nothing if `op` has none.
std::optional<c10::KernelFunction> UnboxedKernelFor(
    const c10::OperatorHandle& op, const NextKernel& next);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_HOOK_UNBOXED_KERNELS_H_
