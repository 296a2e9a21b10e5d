#ifndef NANHOUND_TRACER_BASE_OP_CACHE_H_
#define NANHOUND_TRACER_BASE_OP_CACHE_H_

#include "tracer/ops/op_traits.h"

namespace nanhound {

// Working an op's traits out costs more than running it, so they are kept for
// the life of the process. Thread-safe.
const OpTraits& TraitsOf(const c10::OperatorHandle& op);
// Of the overload with no name. It throws if there is no such op.
const OpTraits& TraitsByName(const char* name);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_BASE_OP_CACHE_H_
