// A slice may hold ops that are not torch's own. Their libraries register them
// when loaded. A path in a trace could be a stranger's, so none is ever loaded.
#ifndef NANHOUND_REPLAY_LIBRARIES_H_
#define NANHOUND_REPLAY_LIBRARIES_H_

#include <string>

#include "absl/status/status.h"

namespace nanhound::replay {

// Loads a library of ops that the user named. Nothing is ever unloaded.
absl::Status LoadLibrary(const std::string& path);

// Loads the ops of the torchvision that is installed beside torch, which is at
// $NANHOUND_TORCH or else wherever LibTorch was loaded from.
absl::Status LoadTorchvision();

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_LIBRARIES_H_
