#ifndef NANHOUND_TRACER_SITE_STACK_CAPTURE_H_
#define NANHOUND_TRACER_SITE_STACK_CAPTURE_H_

#include <cstdint>

namespace nanhound {

// The calling thread's stack as an id of SiteTable, or 0 if it has no frames:
// the Python stack, or the native one in a program with no Python. During
// backward it stops where the autograd engine was entered. It may take the GIL.
uint32_t CaptureStack(bool in_backward);

// Spares CaptureStack() most frames. Each frame of the Python function with
// this `code` must call NoteModuleBoundary() before and after it calls the
// module. Requires the GIL.
void SetModuleCallCode(void* code);
void NoteModuleBoundary();
// For all threads, after a time in which boundaries went unnoted.
void ForgetModuleCalls();

}  // namespace nanhound

#endif  // NANHOUND_TRACER_SITE_STACK_CAPTURE_H_
