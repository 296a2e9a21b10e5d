// A random op gives the same numbers again only from the same generator state,
// so the tracer saves that state and replay restores it. Thread-safe.
#ifndef NANHOUND_TRACER_OPS_RNG_STATE_H_
#define NANHOUND_TRACER_OPS_RNG_STATE_H_

#include <ATen/core/Tensor.h>

#include "tracer/ops/op_info.h"

namespace nanhound {

// The state of the generator that a random op will draw from. Undefined if its
// device is not traced.
at::Tensor GeneratorState(Arguments arguments);
void RewindGenerator(Arguments arguments, const at::Tensor& state);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_OPS_RNG_STATE_H_
