// The tracer and replay call LibTorch's C++ interface, which changes with each
// minor version. So the package holds a build of them for each torch that it
// serves, in lib/torch-NAME. This finds NAME, as _builds.py does for Python.
//
// It uses only the C library, since the preloaded library includes it.
#ifndef NANHOUND_PROTO_BASE_TORCH_VERSION_H_
#define NANHOUND_PROTO_BASE_TORCH_VERSION_H_

#include <regex.h>

#include <climits>
#include <cstdio>
#include <cstring>

namespace nanhound {

struct TorchVersion {
  // As in 2.11.0+cu130. Empty if the torch does not say.
  char full[128] = "";
  // PyTorch's own releases of one minor version share a build, as in 2.11. Any
  // other torch may differ from them, and needs one under its full version.
  char build_name[128] = "";
};

// `folder` is the Python package `torch`, or an unpacked LibTorch.
inline TorchVersion ReadTorchVersion(const char* folder) {
  constexpr struct {
    const char* name;
    const char* format;
  } kFiles[] = {{"version.py", "__version__ = %*['\"]%127[^'\"/]"},
                {"build-version", "%127[^/ \r\n]"}};
  TorchVersion version;
  for (const auto& [name, format] : kFiles) {
    char path[PATH_MAX];
    std::snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE* file = std::fopen(path, "re");
    if (file == nullptr) continue;
    for (char line[256]; version.full[0] == '\0' &&
                         std::fgets(line, sizeof line, file) != nullptr;) {
      std::sscanf(line, format, version.full);
    }
    std::fclose(file);
  }
  std::memcpy(version.build_name, version.full, sizeof version.full);
  regex_t release;
  if (regcomp(&release, R"(^([0-9]+\.[0-9]+)\.[0-9]+\+(cpu|cu[0-9]+)$)",
              REG_EXTENDED) == 0) {
    if (regmatch_t parts[2]; regexec(&release, version.full, 2, parts, 0) == 0)
      version.build_name[parts[1].rm_eo] = '\0';
    regfree(&release);
  }
  return version;
}

}  // namespace nanhound

#endif  // NANHOUND_PROTO_BASE_TORCH_VERSION_H_
