// `nanhound run` preloads this into programs that may not be Python. It loads
// the tracer if the program links LibTorch, and otherwise nothing.
//
// It uses only the C library. The system's libstdc++, loaded first, would take
// the place of a newer one that a child of the program brings with it.
#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace nanhound {
namespace {

constexpr char kOptionsName[] = "NANHOUND_OPTIONS";

// Whether this process was under `nanhound run` with no LibTorch at its start.
bool waiting_for_libtorch = false;

void* Loaded(const char* library) {
  return dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
}

// Has `nanhound record` save a blinding gap, so that the run is not called
// clean.
void RecordNotStarted(const char* cause) {
  char text[1024];
  std::snprintf(text, sizeof text, "%s", cause);
  // What is left needs no escaping in JSON.
  for (char* c = text; *c != '\0'; ++c) {
    if (*c == '"' || *c == '\\' || static_cast<unsigned char>(*c) < ' ')
      *c = ' ';
  }
  Dl_info self = {};
  char command[PATH_MAX];
  if (dladdr(kOptionsName, &self) == 0) return;
  const char* slash = std::strrchr(self.dli_fname, '/');
  if (slash == nullptr) return;
  std::snprintf(command, sizeof command, "%.*s/../bin/nanhound",
                static_cast<int>(slash - self.dli_fname), self.dli_fname);

  int record[2];
  if (pipe2(record, O_CLOEXEC) != 0) return;
  dprintf(
      record[1],
      R"({"summary": {"coverage": {"unchecked": [{"count": 1, "blinding": true, )"
      R"("what": "every op, since the tracer could not start", "remedy": "%s"}]}}})",
      text);
  close(record[1]);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, record[0], STDIN_FILENO);
  char verb[] = "record";
  char* arguments[] = {command, verb, nullptr};
  if (pid_t child = 0; posix_spawn(&child, command, &actions, nullptr,
                                   arguments, environ) == 0) {
    waitpid(child, nullptr, 0);
  }
  posix_spawn_file_actions_destroy(&actions);
  close(record[0]);
}

// The tracer calls LibTorch's C++ interface, which changes with each version.
bool IsTheTorchBuiltFor(void* c10) {
  char folder[PATH_MAX];
  if (dlinfo(c10, RTLD_DI_ORIGIN, folder) != 0) return true;
  constexpr const char* kVersionFiles[] = {"version.py", "build-version"};
  for (const char* name : kVersionFiles) {
    char path[PATH_MAX + 32];
    std::snprintf(path, sizeof path, "%s/../%s", folder, name);
    FILE* file = std::fopen(path, "re");
    if (file == nullptr) continue;
    char text[1024] = {};
    const size_t length = std::fread(text, 1, sizeof(text) - 1, file);
    std::fclose(file);
    return length == 0 || std::strstr(text, NANHOUND_TORCH_VERSION) != nullptr;
  }
  return true;
}

// Returns null, or the cause and the remedy.
const char* StartTracer(void* c10, const char* options) {
  if (!IsTheTorchBuiltFor(c10)) {
    return "nanhound was built for torch " NANHOUND_TORCH_VERSION
           ", and this program has another; build both against the same one";
  }
  void* tracer = dlopen("libnanhound.so", RTLD_NOW);
  void* start = tracer ? dlsym(tracer, "nanhound_start_native") : nullptr;
  if (start == nullptr) {
    static char problem[1024];
    std::snprintf(problem, sizeof problem, "%s; try nanhound doctor",
                  dlerror());
    return problem;
  }
  return reinterpret_cast<const char* (*)(const char*)>(start)(options);
}

__attribute__((constructor)) void StartIfLibTorch() {
  const char* options = std::getenv(kOptionsName);
  if (options == nullptr) return;
  void* c10 = Loaded("libc10.so");
  waiting_for_libtorch = c10 == nullptr;
  if (c10 == nullptr) return;
  if (const char* problem = StartTracer(c10, options)) {
    dprintf(STDERR_FILENO, "nanhound: not tracing: %s\n", problem);
    RecordNotStarted(problem);
  }
}

// Python loads LibTorch late too, but has a start-up hook of its own.
__attribute__((destructor)) void RecordIfLibTorchCameLate() {
  if (waiting_for_libtorch &&
      dlsym(RTLD_DEFAULT, "Py_IsInitialized") == nullptr &&
      Loaded("libc10.so") != nullptr && Loaded("libnanhound.so") == nullptr) {
    RecordNotStarted(
        "the program loaded LibTorch after it had started; link it with "
        "LibTorch");
  }
}

}  // namespace
}  // namespace nanhound
