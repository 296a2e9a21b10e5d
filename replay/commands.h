// The subcommands of nanhound-replay. They return what is to be printed, so
// that tests can call them, and they throw nothing that an op throws.
#ifndef NANHOUND_REPLAY_COMMANDS_H_
#define NANHOUND_REPLAY_COMMANDS_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace nanhound::replay {

inline constexpr int kExitUnverified = 1;
inline constexpr int kExitError = 2;

// kMessage is a serialized pb::ReplayAnswer, for the nanhound command.
enum class Format { kText, kJson, kMessage };

struct Flags {
  std::vector<std::string> paths;
  std::optional<int> finding;
  Format format = Format::kText;
  std::string device;
  std::vector<std::string> libraries;
  std::vector<std::string> dtypes;  // For replay.
  std::string output;               // For bisect, like the next two.
  std::string from;
  bool margin = false;
  bool only_verdict = false;  // For compare.
};

struct Outcome {
  int status = 0;
  std::string out;
  std::string err;
};

Outcome ReplayCommand(const Flags& flags);
Outcome BisectCommand(const Flags& flags);
Outcome CompareCommand(const Flags& flags);

Outcome ErrorOutcome(absl::string_view message, Format format);

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_COMMANDS_H_
