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

#include "tracer/api/tracer_loader.h"
#include "tracer/base/loaded_torch.h"

namespace nanhound {
namespace {

constexpr char kOptionsName[] = "NANHOUND_OPTIONS";

// Whether this process was under `nanhound run` with no LibTorch at its start.
bool waiting_for_libtorch = false;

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
  char folder[PATH_MAX];
  FindOwnFolder(folder);
  char command[PATH_MAX + 32];
  std::snprintf(command, sizeof command, "%s/../bin/nanhound", folder);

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

__attribute__((constructor)) void StartIfLibTorch() {
  const char* options = std::getenv(kOptionsName);
  if (options == nullptr) return;
  waiting_for_libtorch = LoadedLibrary("libc10.so") == nullptr;
  if (waiting_for_libtorch) return;
  const LoadedTracer tracer = LoadTracer();
  auto* start = SymbolIn<const char*(const char*)>(tracer.library,
                                                   "nanhound_start_native");
  if (const char* problem = start ? start(options) : tracer.problem) {
    dprintf(STDERR_FILENO, "nanhound: not tracing: %s\n", problem);
    RecordNotStarted(problem);
  }
}

// Python loads LibTorch late too, but has a start-up hook of its own.
__attribute__((destructor)) void RecordIfLibTorchCameLate() {
  if (waiting_for_libtorch &&
      dlsym(RTLD_DEFAULT, "Py_IsInitialized") == nullptr &&
      LoadedLibrary("libc10.so") != nullptr &&
      LoadedLibrary(kTracerFile) == nullptr) {
    RecordNotStarted(
        "the program loaded LibTorch after it had started; link it with "
        "LibTorch");
  }
}

}  // namespace
}  // namespace nanhound
