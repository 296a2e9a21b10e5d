// The flags of `nanhound bisect -- COMMAND`, which docs/bisect.md describes.
#ifndef NANHOUND_TOOLS_CLI_BISECT_OPTIONS_H_
#define NANHOUND_TOOLS_CLI_BISECT_OPTIONS_H_

#include <cstdint>
#include <string>
#include <vector>

namespace nanhound {

struct BisectFlags {
  bool json = false;
  std::string output = "nanhound-fix.json";
  std::string from;
  std::string device;
  std::vector<std::string> libraries;
  uint64_t max_steps = 0;  // 0: until soon after the failing step.
  int max_runs = 8;
  bool allow_writes = false;
  std::vector<std::string> command;
};

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_BISECT_OPTIONS_H_
