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

// While it lives, a random op with these arguments draws from `state`, if that
// is defined, and leaves no trace of that.
class BorrowedGenerator {
 public:
  BorrowedGenerator(Stack arguments, const at::Tensor& state);
  BorrowedGenerator(const BorrowedGenerator&) = delete;
  BorrowedGenerator& operator=(const BorrowedGenerator&) = delete;
  ~BorrowedGenerator();

 private:
  const Stack arguments_;
  at::Tensor own_;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_OPS_RNG_STATE_H_
