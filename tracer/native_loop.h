#ifndef NANHOUND_TRACER_NATIVE_LOOP_H_
#define NANHOUND_TRACER_NATIVE_LOOP_H_

#include "proto/ops/op_info.h"
#include "tracer/context.h"
#include "tracer/tracer.h"

namespace nanhound {

// A C++ program has no front end to announce its losses and steps, so they are
// read off the ops. Call it before each op; it may change the context's phase.
// In a Python process it does nothing.
void FollowNativeLoop(Tracer& tracer, Arguments arguments, Context* context);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_NATIVE_LOOP_H_
