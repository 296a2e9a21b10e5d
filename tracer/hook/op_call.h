// What the hook does for one call of an op: it runs the op, and tells the
// Session before and after. Any thread may call these. They throw what the op
// throws, or an incident that has become due.
#ifndef NANHOUND_TRACER_HOOK_OP_CALL_H_
#define NANHOUND_TRACER_HOOK_OP_CALL_H_

#include "absl/functional/function_ref.h"
#include "tracer/hook/redispatch.h"

namespace nanhound {

struct OpOutcome {
  Arguments results;      // They last until the hook returns.
  bool promoted = false;  // The fixer has run it in fp32.
};

// Runs the op, through the fixer if it is given one. It may be called again
// after it has thrown.
using OpRunner = absl::FunctionRef<OpOutcome(FixApplier* fixer)>;

// For a call that is no inner one, of an op that is no composite.
void TraceCall(Session& session, const OpTraits& kind, Arguments arguments,
               ThreadState& thread, OpRunner run);

// The boxed hook, which serves any op. It runs the op with `next`.
c10::KernelFunction BoxedKernelFor(NextKernel next);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_HOOK_OP_CALL_H_
