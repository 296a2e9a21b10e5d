// libnanhound.so, which C++ programs link. It passes each call of the public
// header on to the build of the tracer that fits the program's LibTorch.
#include "tracer/api/tracer_loader.h"
#include "tracer/base/loaded_torch.h"
#include "tracer/include/nanhound/nanhound.h"

namespace nanhound {
namespace {

const LoadedTracer& TheTracer() {
  static const LoadedTracer tracer = LoadTracer();
  return tracer;
}

}  // namespace

// Null where there is no tracer, and so no trace that could have started.
#define NANHOUND_IN_TRACER(name) \
  SymbolIn<decltype(name)>(TheTracer().library, #name)

NANHOUND_API const char* nanhound_start_in(const char* output_folder,
                                           int keep_going) {
  auto* call = NANHOUND_IN_TRACER(nanhound_start_in);
  return call ? call(output_folder, keep_going) : TheTracer().problem;
}

NANHOUND_API const char* nanhound_watch_in(const char* output_folder,
                                           int on_incident) {
  auto* call = NANHOUND_IN_TRACER(nanhound_watch_in);
  return call ? call(output_folder, on_incident) : TheTracer().problem;
}

NANHOUND_API int nanhound_before_step(void* const* parameters, int64_t count) {
  auto* call = NANHOUND_IN_TRACER(nanhound_before_step);
  return call ? call(parameters, count) : 0;
}

NANHOUND_API void nanhound_after_step(void* const* parameters, int64_t count) {
  if (auto* call = NANHOUND_IN_TRACER(nanhound_after_step))
    call(parameters, count);
}

NANHOUND_API const char* nanhound_take_incident() {
  auto* call = NANHOUND_IN_TRACER(nanhound_take_incident);
  return call ? call() : nullptr;
}

NANHOUND_API void nanhound_hook_thread() {}

NANHOUND_API void nanhound_stop() {
  if (auto* call = NANHOUND_IN_TRACER(nanhound_stop)) call();
}

}  // namespace nanhound
