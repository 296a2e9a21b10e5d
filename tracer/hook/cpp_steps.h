#ifndef NANHOUND_TRACER_HOOK_CPP_STEPS_H_
#define NANHOUND_TRACER_HOOK_CPP_STEPS_H_

#include "tracer/ops/op_info.h"
#include "tracer/session.h"
#include "tracer/site/op_context.h"

namespace nanhound {

// A C++ program has no front end to announce its losses and steps, so they are
// read off the ops. Call it before each op outside backward, in a process with
// no Python. It may change the context's phase.
void FollowNativeLoop(Session& session, Arguments arguments,
                      OpContext* context);

// For a program that says itself where its step ends.
void EndNativeStep(Session& session);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_HOOK_CPP_STEPS_H_
