// Takes the stack at every op. Reading names and lines would be too slow for
// that, so it only hashes each frame's code address and position, and reads the
// rest when the hash is new.
#ifndef NANHOUND_TRACER_SITE_STACK_CAPTURE_H_
#define NANHOUND_TRACER_SITE_STACK_CAPTURE_H_

#include <array>
#include <cstdint>

namespace nanhound {

// What a thread keeps from one stack to the next. Only this file reads it.
struct StackMemory {
  // The frames from a module call outwards, which stay as they are until that
  // module is left.
  struct OuterFrames {
    void* module_call;  // Null until a stack has been taken inside it.
    uint64_t key;
  };
  static constexpr uint32_t kDeepest = 32;

  uint64_t last_key = 0;
  uint32_t last_id = 0;
  uint32_t depth = 0;  // Of module calls.
  uint64_t epoch = 0;
  std::array<OuterFrames, kDeepest> entered = {};  // Outermost first.
};

// The calling thread's stack as an id of SiteTable, or 0 if it has no frames:
// the Python stack, or the native one in a program with no Python. During
// backward it stops where the autograd engine was entered. It may take the GIL.
uint32_t CaptureStack(StackMemory& memory, bool in_backward);

// The frames outside the innermost module call stay the same from op to op, so
// CaptureStack() can reuse their hash, if it is told when a module is entered
// or left. `code` is that of the Python function which calls modules. The next
// two must be called around each, inside that function. Requires the GIL.
void SetModuleCallCode(void* code);
void EnterModuleCall(StackMemory& memory);
void LeaveModuleCall(StackMemory& memory);
// Drops every thread's saved hash. Call it if boundaries may have been missed.
void ForgetModuleCalls();

}  // namespace nanhound

#endif  // NANHOUND_TRACER_SITE_STACK_CAPTURE_H_
