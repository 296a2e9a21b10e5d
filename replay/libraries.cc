#include "replay/libraries.h"

#include <dlfcn.h>
#include <link.h>

#include <cstdlib>
#include <filesystem>
#include <system_error>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "proto/base/text.h"

namespace nanhound::replay {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> TorchFolders() {
  std::vector<fs::path> folders;
  if (const char* folder = std::getenv("NANHOUND_TORCH")) {
    folders.emplace_back(folder);
  }
  void* torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  link_map* loaded = nullptr;
  if (torch != nullptr && dlinfo(torch, RTLD_DI_LINKMAP, &loaded) == 0) {
    folders.push_back(fs::path(loaded->l_name).parent_path().parent_path());
  }
  return folders;
}

}  // namespace

absl::Status LoadLibrary(const std::string& path) {
  // Without a slash, dlopen would search the system's folders instead.
  const std::string file = absl::StrContains(path, '/') ? path : "./" + path;
  // Lazily, since an extension refers to Python functions that ops never call.
  if (dlopen(file.c_str(), RTLD_LAZY | RTLD_GLOBAL) != nullptr) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      Printable(absl::StrCat("cannot load ", path, ": ", dlerror())));
}

absl::Status LoadTorchvision() {
  for (const fs::path& torch : TorchFolders()) {
    bool found = false;
    std::error_code absent;
    for (const fs::directory_entry& entry :
         fs::directory_iterator(torch / ".." / "torchvision", absent)) {
      const fs::path& file = entry.path();
      if (absl::StartsWith(file.filename().string(), "_C") &&
          file.extension() == ".so") {
        if (absl::Status status = LoadLibrary(file); !status.ok())
          return status;
        found = true;
      }
    }
    if (found) return absl::OkStatus();
  }
  return absl::NotFoundError(
      "torchvision is not installed beside torch; install it, or name its "
      "_C.so with --load");
}

}  // namespace nanhound::replay
