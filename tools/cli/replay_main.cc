// bin/nanhound-replay, which becomes the one that fits the installed torch.
#include <iostream>

#include "proto/base/text.h"
#include "tools/cli/commands/commands.h"

int main(int argc, char** argv) {
  const absl::StatusOr<int> status =
      nanhound::ReplayCommand({argv + 1, argv + argc});
  if (status.ok()) return *status;
  std::cerr << "nanhound: " << nanhound::Printable(status.status().message())
            << "\n";
  return 2;
}
