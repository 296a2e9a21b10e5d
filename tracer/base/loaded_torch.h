// Looks into the torch that this process has loaded. What only its CUDA builds
// have cannot be linked, since one build of the tracer serves its CPU build
// too. It uses only the C library, and is thread-safe.
#ifndef NANHOUND_TRACER_BASE_LOADED_TORCH_H_
#define NANHOUND_TRACER_BASE_LOADED_TORCH_H_

#include <dlfcn.h>

#include <climits>
#include <cstring>

#include "proto/base/torch_version.h"

namespace nanhound {

// A handle for dlsym(), which also searches the libraries that this one needs.
// Null if it is not loaded.
inline void* LoadedLibrary(const char* name) {
  return dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
}

// Null if there is no such symbol, or `library` is null.
template <typename T>
T* SymbolIn(void* library, const char* name) {
  return library == nullptr ? nullptr
                            : reinterpret_cast<T*>(dlsym(library, name));
}

inline TorchVersion LoadedTorchVersion() {
  void* c10 = LoadedLibrary("libc10.so");
  char folder[PATH_MAX + 4];
  if (c10 == nullptr || dlinfo(c10, RTLD_DI_ORIGIN, folder) != 0) return {};
  std::memcpy(folder + std::strlen(folder), "/..", sizeof "/..");
  return ReadTorchVersion(folder);
}

}  // namespace nanhound

#endif  // NANHOUND_TRACER_BASE_LOADED_TORCH_H_
