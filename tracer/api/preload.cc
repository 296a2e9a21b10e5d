// `nanhound run` preloads this into programs that may not be Python. It does
// nothing, and loads nothing, unless the program links LibTorch.
#include <dlfcn.h>
#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <new>
#include <string>

namespace nanhound {
namespace {

void (*hook_thread)() = nullptr;

// The tracer calls LibTorch's C++ interface, which changes with each version.
bool IsTheTorchBuiltFor(void* c10) {
  char folder[4096];
  if (dlinfo(c10, RTLD_DI_ORIGIN, folder) != 0) return true;
  for (const char* name : {"/../version.py", "/../build-version"}) {
    FILE* file = std::fopen((std::string(folder) + name).c_str(), "re");
    if (file == nullptr) continue;
    char text[1024] = {};
    const size_t length = std::fread(text, 1, sizeof(text) - 1, file);
    std::fclose(file);
    return length == 0 || std::strstr(text, NANHOUND_TORCH_VERSION) != nullptr;
  }
  return true;
}

__attribute__((constructor)) void StartIfLibTorch() {
  const char* options = std::getenv("NANHOUND_OPTIONS");
  void* c10 = options ? dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  if (c10 == nullptr) return;
  if (!IsTheTorchBuiltFor(c10)) {
    std::fputs(
        "nanhound: not tracing: it was built for torch " NANHOUND_TORCH_VERSION
        ", and this program has another\n",
        stderr);
    return;
  }
  void* tracer = dlopen("libnanhound.so", RTLD_NOW);
  if (tracer == nullptr) {
    std::fprintf(stderr, "nanhound: not tracing: %s\n", dlerror());
    return;
  }
  reinterpret_cast<void (*)(const char*)>(
      dlsym(tracer, "nanhound_start_native"))(options);
  hook_thread =
      reinterpret_cast<void (*)()>(dlsym(tracer, "nanhound_hook_thread"));
}

struct ThreadStart {
  void* (*routine)(void*);
  void* argument;
};

void* RunHooked(void* raw) {
  const ThreadStart start = *static_cast<ThreadStart*>(raw);
  delete static_cast<ThreadStart*>(raw);
  hook_thread();
  return start.routine(start.argument);
}

}  // namespace
}  // namespace nanhound

// The hook's key is thread-local, so each new thread has to take it up.
extern "C" __attribute__((visibility("default"))) int pthread_create(
    pthread_t* thread, const pthread_attr_t* attributes,
    void* (*routine)(void*), void* argument) noexcept {
  static const auto create = reinterpret_cast<decltype(&pthread_create)>(
      dlsym(RTLD_NEXT, "pthread_create"));
  auto* start = nanhound::hook_thread == nullptr
                    ? nullptr
                    : new (std::nothrow)
                          nanhound::ThreadStart{routine, argument};
  if (start == nullptr) return create(thread, attributes, routine, argument);
  const int error = create(thread, attributes, nanhound::RunHooked, start);
  if (error != 0) delete start;
  return error;
}
