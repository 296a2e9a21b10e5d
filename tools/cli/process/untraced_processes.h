#ifndef NANHOUND_TOOLS_CLI_PROCESS_UNTRACED_PROCESSES_H_
#define NANHOUND_TOOLS_CLI_PROCESS_UNTRACED_PROCESSES_H_

#include <sys/types.h>

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "proto/run/run.h"

namespace nanhound {

// A process that uses PyTorch, but that nanhound's start-up hook never reached.
struct UntracedProcess {
  pb::Header header;   // Its pid, program and rank.
  std::string remedy;  // With the cause.
};

// The hook travels in the environment, so `python -I` or a script that sets
// PYTHONPATH loses it. Such a process has no nanhound in it to say so, and its
// run would look like one that never used PyTorch. This watches the descendants
// of this process from outside, through /proc, for those that lost the hook and
// load LibTorch. It misses one that comes and goes between two polls.
//
// Not thread-safe.
class UntracedProcesses {
 public:
  // `hook_folder` holds nanhound's sitecustomize.py.
  explicit UntracedProcesses(std::filesystem::path hook_folder);

  void Poll();

  // Those seen so far that have no trace in `run`.
  std::vector<UntracedProcess> MissingFrom(const Run& run) const;

 private:
  struct Descendant {
    std::vector<pid_t> ancestors;
    std::string command_line;  // When it changes, the process is judged anew.
    std::string python_path;
    std::optional<UntracedProcess> unhooked;  // Reset if a tracer turns up.
    std::filesystem::path torch;  // The folder of its torch, once loaded.
  };

  void FindNewDescendants();
  void Inspect(pid_t pid, Descendant& process) const;

  const std::filesystem::path hook_folder_;
  std::map<pid_t, pid_t> parents_;  // Of every live process.
  std::map<pid_t, Descendant> descendants_;
};

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_PROCESS_UNTRACED_PROCESSES_H_
