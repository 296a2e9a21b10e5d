// Traces part of a LibTorch program. Link nanhound::tracer.
#ifndef NANHOUND_NANHOUND_H_
#define NANHOUND_NANHOUND_H_

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#define NANHOUND_API extern "C" __attribute__((visibility("default")))

// Starts tracing every thread, into a new run in the folder. Returns null, or
// why it could not; that text lasts until the thread's next call.
NANHOUND_API const char* nanhound_start_in(const char* output_folder,
                                           int keep_going);

// The same, as `nanhound watch` does. `on_incident` is a nanhound::OnIncident.
NANHOUND_API const char* nanhound_watch_in(const char* output_folder,
                                           int on_incident);

// Checks the gradients of these TensorImpls, which all have one. Returns 1 if
// the optimizer's step is to be skipped.
NANHOUND_API int nanhound_before_step(void* const* parameters, int64_t count);

// Checks their values, and ends the step.
NANHOUND_API void nanhound_after_step(void* const* parameters, int64_t count);

// Null, or the message of an incident that the caller must now raise. That text
// lasts until the thread's next call.
NANHOUND_API const char* nanhound_take_incident();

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

enum class OnIncident { kContinue = 0, kStop = 1, kSkip = 2 };

// Watches while it lives, in place of a Scope.
class Watch {
 public:
  explicit Watch(const std::string& output_folder = "nanhound-out",
                 OnIncident on_incident = OnIncident::kContinue) {
    if (const char* problem = nanhound_watch_in(
            output_folder.c_str(), static_cast<int>(on_incident))) {
      throw std::runtime_error(std::string("nanhound: ") + problem);
    }
  }
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch() { nanhound_stop(); }

  // LibTorch's optimizers have no hook, so call this in place of step(). After
  // a non-finite loss or gradient, kStop throws the incident as a
  // std::runtime_error, and kSkip clears the gradients. Either way the weights
  // stay as they are.
  template <typename Optimizer>
  void Step(Optimizer& optimizer) {
    std::vector<void*> parameters;
    for (auto& group : optimizer.param_groups()) {
      for (auto& parameter : group.params()) {
        if (parameter.grad().defined())
          parameters.push_back(parameter.unsafeGetTensorImpl());
      }
    }
    const auto count = static_cast<int64_t>(parameters.size());
    if (nanhound_before_step(parameters.data(), count) != 0) {
      optimizer.zero_grad(/*set_to_none=*/true);
    }
    if (const char* incident = nanhound_take_incident()) {
      throw std::runtime_error(incident);
    }
    optimizer.step();
    nanhound_after_step(parameters.data(), count);
  }
};

}  // namespace nanhound

#endif  // NANHOUND_NANHOUND_H_
