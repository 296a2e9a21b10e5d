// Loads the build of the tracer that fits a C++ program's LibTorch. It uses
// only the C library, and is thread-safe.
#ifndef NANHOUND_TRACER_API_TRACER_LOADER_H_
#define NANHOUND_TRACER_API_TRACER_LOADER_H_

#include <climits>

namespace nanhound {

inline constexpr char kTracerFile[] = "libnanhound_tracer.so";

struct LoadedTracer {
  void* library = nullptr;  // For dlsym(). It is never unloaded.
  char problem[1024] = "";  // If `library` is null: the cause and the remedy.
};

LoadedTracer LoadTracer();

// The package's lib/, which holds the calling library.
void FindOwnFolder(char (&folder)[PATH_MAX]);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_API_TRACER_LOADER_H_
