// Puts TrialFiles between a program and the file system. Checkpoints are saved
// by Python, C++, Rust and shell commands, some of which bypass libc, so it
// works on system calls: a seccomp filter holds each one that names a file
// until this process has answered it. Unlike a mount namespace, that needs no
// privilege, and containers allow it.
//
// It guards against a job's ordinary saving, and is no defence against a
// program that tries to get round it.
#ifndef NANHOUND_TOOLS_CLI_BISECT_FILE_GUARD_H_
#define NANHOUND_TOOLS_CLI_BISECT_FILE_GUARD_H_

#include <filesystem>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace nanhound {

// Fails, saying why, on a system that cannot do it, such as Linux before 5.9.
absl::Status CheckFileGuard();

// Calls `run` on a thread of its own, and guards every process that it starts.
// See TrialFiles for the folders. A process that outlives the call, or this
// process, can open no more files. The caller must have no other thread.
absl::Status WithFileGuard(const std::filesystem::path& scratch,
                           const std::filesystem::path& copies,
                           absl::FunctionRef<void()> run);

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_BISECT_FILE_GUARD_H_
