#include "tracer/api/tracer_loader.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>

#include "tracer/base/loaded_torch.h"

namespace nanhound {

void FindOwnFolder(char (&folder)[PATH_MAX]) {
  Dl_info self = {};
  folder[0] = '\0';
  if (dladdr(reinterpret_cast<void*>(&FindOwnFolder), &self) != 0) {
    dlinfo(LoadedLibrary(self.dli_fname), RTLD_DI_ORIGIN, folder);
  }
}

LoadedTracer LoadTracer() {
  // It may be of another installation, and a process can have only one.
  LoadedTracer tracer = {LoadedLibrary(kTracerFile)};
  if (tracer.library != nullptr) return tracer;
  const TorchVersion version = LoadedTorchVersion();
  // A LibTorch that was copied beside its program has no version file. Whoever
  // built nanhound for one torch alone has said which it is.
  const char* name =
      version.full[0] != '\0' ? version.build_name : NANHOUND_SOLE_BUILD;
  char folder[PATH_MAX];
  FindOwnFolder(folder);
  char path[2 * PATH_MAX];
  std::snprintf(path, sizeof path, "%s/torch-%s/%s", folder, name, kTracerFile);
  if (access(path, F_OK) != 0) {
    std::snprintf(
        tracer.problem, sizeof tracer.problem,
        "nanhound has no build for torch %s. To make "
        "one, run this in nanhound's source folder: "
        "NANHOUND_TORCH=<the LibTorch folder> pip install "
        "--force-reinstall --no-deps .",
        version.full[0] != '\0' ? version.full : "with no version file");
    return tracer;
  }
  tracer.library = dlopen(path, RTLD_NOW);
  if (tracer.library == nullptr) {
    std::snprintf(tracer.problem, sizeof tracer.problem,
                  "%s; try nanhound doctor", dlerror());
  }
  return tracer;
}

}  // namespace nanhound
