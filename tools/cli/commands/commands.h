#ifndef NANHOUND_TOOLS_CLI_COMMANDS_COMMANDS_H_
#define NANHOUND_TOOLS_CLI_COMMANDS_COMMANDS_H_

// The subcommands of `nanhound`, which docs/commands.md describes. Each returns
// its exit status, or an error that main() prints before it exits with 2.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tools/cli/bisect/options.h"

namespace nanhound {

inline constexpr char kDefaultFolder[] = "nanhound-out";

// For `run` and `watch`.
struct RunFlags {
  bool watch = false;
  std::string on_incident = "continue";
  std::string folder = kDefaultFolder;
  bool keep_going = false;
  std::string stop_at = "damage";
  std::optional<std::string> fix;
  std::string scan = "fast";
  bool fp16_range = false;
  bool no_tensors = false;
  bool eager = false;
  bool whole_step = false;
  std::optional<uint64_t> window;  // In bytes, like `slice`.
  std::optional<uint64_t> slice;
  std::optional<uint32_t> history_every;
  uint64_t max_steps = 0;
  uint32_t verdict_delay = 0;
  std::vector<std::string> command;
};
absl::StatusOr<int> RunCommand(const RunFlags& flags);

absl::StatusOr<int> RecordCommand();

struct ShowFlags {
  bool json = false;
  std::optional<int> finding;
  bool environment = false;
  bool stack = false;
  bool tensors = false;
  std::optional<std::string> tensor;
  std::vector<std::string> paths = {kDefaultFolder};
};
absl::StatusOr<int> ShowCommand(const ShowFlags& flags);

// Replaces this process with nanhound-replay.
absl::StatusOr<int> ReplayCommand(const std::vector<std::string>& arguments);

absl::StatusOr<int> BisectProgramCommand(const BisectFlags& flags);

struct CompareFlags {
  bool json = false;
  uint64_t step = 3;
  std::string folder = kDefaultFolder;
  std::vector<std::string> command;
  std::vector<std::string> replay_arguments;
};
// Saves a step of the program, and replaces this process with nanhound-replay.
absl::StatusOr<int> CompareProgramCommand(const CompareFlags& flags);

struct ExportFlags {
  int finding = 0;
  std::string folder = "nanhound-repro";
  bool tensors_only = false;
  std::optional<std::string> tensorboard;
  std::vector<std::string> paths = {kDefaultFolder};
};
absl::StatusOr<int> ExportCommand(const ExportFlags& flags);

struct ReportFlags {
  std::string output = "nanhound-report.html";
  std::vector<std::string> paths = {kDefaultFolder};
};
absl::StatusOr<int> ReportCommand(const ReportFlags& flags);

absl::StatusOr<int> DoctorCommand();

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_COMMANDS_COMMANDS_H_
