#ifndef NANHOUND_TOOLS_CLI_PROCESS_PROCESS_H_
#define NANHOUND_TOOLS_CLI_PROCESS_PROCESS_H_

#include <sys/types.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace nanhound {

struct Launch {
  std::vector<std::string> command;  // Not empty; found through PATH.
  // Set on top of this process's environment, from which the launcher's own
  // NANHOUND_PYTHON and NANHOUND_TORCH are taken out.
  std::map<std::string, std::string> variables;
  int stdout_fd = -1;  // Inherited if negative, as is stderr.
  int stderr_fd = -1;
  // If set, RunToEnd() calls it about five times a second while it waits.
  std::function<void()> poll;
};

// How a child process ended.
struct Exit {
  pid_t pid = 0;
  int status = 0;     // As a shell gives it.
  int signal = 0;     // The signal that killed it.
  int interrupt = 0;  // A signal that asked this process to end meanwhile.
  // Why it never started; the status is then 127 or 126.
  std::string start_error;
};

// Runs a child to its end. It shares this process's terminal and group, gets
// each signal meant for either of them once, and dies if this process does.
absl::StatusOr<Exit> RunToEnd(const Launch& launch);

// Replaces this process. Returns only if that fails.
absl::Status Become(const Launch& launch);

// Ends this process by `signal`, so that its parent sees what it would have
// seen of the child.
[[noreturn]] void DieBy(int signal);

// "exited with status 1", "was killed by signal 9 (Killed)".
std::string Describe(const Exit& exit);

// The value of an environment variable, or "".
std::string Variable(const char* name);

// `entry`, then the entries of the colon-separated list in variable `name`.
std::string Prepended(const std::string& entry, const char* name);

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_PROCESS_PROCESS_H_
