// Traces part of a LibTorch program. Link nanhound::tracer.
#ifndef NANHOUND_NANHOUND_H_
#define NANHOUND_NANHOUND_H_

#include <stdexcept>
#include <string>

#define NANHOUND_API extern "C" __attribute__((visibility("default")))

// Starts tracing every thread, into a new run in the folder. Returns null, or
// why it could not; that text lasts until the thread's next call.
NANHOUND_API const char* nanhound_start_in(const char* output_folder,
                                           int keep_going);

// Does nothing, since every thread is traced. Older programs call it.
NANHOUND_API void nanhound_hook_thread();

// Waits for the open verdicts, and closes the trace.
NANHOUND_API void nanhound_stop();

namespace nanhound {

// Traces while it lives. An incident is thrown from a later op, as a
// std::runtime_error, unless `keep_going`. One Scope may live at a time.
class Scope {
 public:
  explicit Scope(const std::string& output_folder = "nanhound-out",
                 bool keep_going = false) {
    if (const char* problem =
            nanhound_start_in(output_folder.c_str(), keep_going ? 1 : 0)) {
      throw std::runtime_error(std::string("nanhound: ") + problem);
    }
  }
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope() { nanhound_stop(); }
};

}  // namespace nanhound

#endif  // NANHOUND_NANHOUND_H_
