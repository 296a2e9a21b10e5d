// CPython's functions for walking a stack need the GIL, and allocate an object
// for each frame, which is too slow to do at every op. A thread's own frames do
// not change while it is inside an op, so this reads them where they lie, as
// sampling profilers do.
#ifndef NANHOUND_TRACER_SITE_INTERPRETER_FRAMES_H_
#define NANHOUND_TRACER_SITE_INTERPRETER_FRAMES_H_

#include <cstdint>
#include <cstring>

namespace nanhound {

// Offsets into the interpreter's structures, which are fixed for each minor
// version of 64-bit CPython.
class InterpreterFrames {
 public:
  // Null for a version that is not known. Python must be running.
  static const InterpreterFrames* OfThisPython();

  // Calls `visit(frame, code, position)`, innermost first, while it returns
  // true. `thread` is the calling thread's PyThreadState. There may be frames
  // that Python's own functions leave out.
  template <typename Visit>
  void Walk(const void* thread, Visit&& visit) const {
    const void* holder = c_frame < 0 ? thread : At<void*>(thread, c_frame);
    for (void* frame = At<void*>(holder, innermost); frame != nullptr;
         frame = At<void*>(frame, caller)) {
      const auto place = At<uintptr_t>(frame, position);
      // From 3.14 on, the lowest bits of the pointer are a tag.
      const uintptr_t address = At<uintptr_t>(frame, code) & ~uintptr_t{7};
      if (place != 0 && !visit(frame, address, place)) return;
    }
  }

  int c_frame;    // In PyThreadState; negative if it has the next itself.
  int innermost;  // In that.
  int caller;     // In a frame, like the rest.
  int code;
  int position;

 private:
  template <typename Field>
  static Field At(const void* structure, int offset) {
    Field field;
    std::memcpy(&field, static_cast<const char*>(structure) + offset,
                sizeof(field));
    return field;
  }
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_SITE_INTERPRETER_FRAMES_H_
