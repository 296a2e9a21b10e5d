#ifndef NANHOUND_TRACER_RECORD_TRACED_CALL_H_
#define NANHOUND_TRACER_RECORD_TRACED_CALL_H_

#include <ATen/core/Tensor.h>

#include "tracer/site/thread_state.h"
#include "tracer/tape/tape.h"

namespace nanhound {

// One call of an op, from just before it runs until just after. It belongs to
// the calling thread, which keeps the arguments alive.
struct TracedCall {
  const OpTraits& kind() const { return *context.own.op; }

  OpContext context;
  Arguments arguments;
  Activity activity = Activity::kNone;
  bool promoted = false;          // A fix runs it in fp32.
  bool may_copy = true;           // Else tracing it must allocate no tensor.
  bool autocast_enabled = false;  // Set only if it raised.

  // Session::Begin() sets these. Freeing `op` needs the Tracer's lock, so it
  // must go back through End(), Fail() or Tracer::Discard().
  at::Tensor generator_state;
  Shared<Op> op;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_RECORD_TRACED_CALL_H_
