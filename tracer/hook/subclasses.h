// A Python tensor subclass runs its inner ops with the hook's key switched off,
// so the hook can only look from outside. These functions may take the GIL.
#ifndef NANHOUND_TRACER_HOOK_SUBCLASSES_H_
#define NANHOUND_TRACER_HOOK_SUBCLASSES_H_

#include "tracer/ops/op_info.h"
#include "tracer/tracer.h"

namespace nanhound {

// With each DTensor replaced by its local shard.
Stack LocalTensors(Arguments values);

// Whether the op can be traced. An elementwise op on DTensors is the same op on
// their shards: `arguments` then become those, and `wrapped` is set. Any other
// op on a subclass is recorded as unchecked.
bool SeeThroughSubclasses(const OpInfo& op, Tracer& tracer, Stack* arguments,
                          bool* wrapped);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_HOOK_SUBCLASSES_H_
