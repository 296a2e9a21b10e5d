// Puts the hook into PyTorch's dispatcher, at the key BackendSelect.
//
// Every thread includes that key from its start, so no thread-local state of
// the program changes. It lies below autograd, autocast, functorch and tensor
// subclasses, and above every backend, so the hook sees each op on plain
// tensors, in the dtypes that it really runs in.
#ifndef NANHOUND_TRACER_HOOK_INSTALL_H_
#define NANHOUND_TRACER_HOOK_INSTALL_H_

#include "absl/status/status.h"

namespace nanhound {

// Installs it once and for good, for ops that are registered later too. With no
// active Tracer, the hook only passes ops on. Fails if another library has
// replaced the key's fallback. Thread-safe.
absl::Status InstallHook();

}  // namespace nanhound

#endif  // NANHOUND_TRACER_HOOK_INSTALL_H_
