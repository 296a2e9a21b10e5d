// Takes the stack at every op. Reading names and lines would be too slow for
// that, so it only hashes each frame's code address and position, and reads the
// rest when the hash is new.
#ifndef NANHOUND_TRACER_SITE_STACK_CAPTURE_H_
#define NANHOUND_TRACER_SITE_STACK_CAPTURE_H_

#include <cstdint>

namespace nanhound {

// The calling thread's stack as an id of SiteTable, or 0 if it has no frames:
// the Python stack, or the native one in a program with no Python. During
// backward it stops where the autograd engine was entered. It may take the GIL.
uint32_t CaptureStack(bool in_backward);

// The frames outside the innermost module call stay the same from op to op, so
// CaptureStack() can reuse their hash, if it is told when a module is entered
// or left. `code` is that of the Python function which calls modules, and which
// must call the next two around each. Requires the GIL.
void SetModuleCallCode(void* code);
void EnterModuleCall();
void LeaveModuleCall();
// Drops every thread's saved hash. Call it if boundaries may have been missed.
void ForgetModuleCalls();

}  // namespace nanhound

#endif  // NANHOUND_TRACER_SITE_STACK_CAPTURE_H_
