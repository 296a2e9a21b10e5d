#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "proto/base/status_macros.h"
#include "proto/print/phrases.h"
#include "proto/run/blind_spots.h"
#include "proto/run/run.h"
#include "tools/cli/commands/commands.h"
#include "tools/cli/process/install.h"
#include "tools/cli/process/traced_program.h"

namespace nanhound {
namespace {

absl::StatusOr<TracedRun> SaveStep(const CompareFlags& flags, uint64_t step) {
  pb::Options options;
  NANHOUND_ASSIGN_OR_RETURN(*options.mutable_output_dir(),
                            OptionPath(flags.folder));
  options.set_watch(true);
  options.set_history_every(0);
  options.set_save_step(step);
  NANHOUND_ASSIGN_OR_RETURN(TracedRun traced,
                            RunTraced(options, {.command = flags.command,
                                                .stdout_fd = STDERR_FILENO}));
  if (!traced.exit.start_error.empty())
    return absl::NotFoundError(traced.exit.start_error);
  if (traced.exit.interrupt != 0) DieBy(traced.exit.interrupt);
  return traced;
}

}  // namespace

absl::StatusOr<int> CompareProgramCommand(const CompareFlags& flags) {
  NANHOUND_RETURN_IF_ERROR(FindTorchBuild().status());
  NANHOUND_ASSIGN_OR_RETURN(TracedRun traced, SaveStep(flags, flags.step));
  const pb::Summary total = TotalSummary(traced.run);
  const auto steps = static_cast<uint64_t>(total.steps());
  if (FirstSavedStep(traced.run) == nullptr && traced.exit.status == 0 &&
      total.coverage().ops() > 0 && flags.step > 0 && steps <= flags.step) {
    std::cerr << "nanhound: the program ended after " << Count(steps, "step")
              << ". Running it again, for "
              << (steps == 0 ? "all of its ops" : "the last") << ".\n";
    NANHOUND_ASSIGN_OR_RETURN(
        traced, SaveStep(flags, std::max<uint64_t>(steps, 1) - 1));
  }
  if (FirstSavedStep(traced.run) == nullptr) {
    const std::vector<std::string> blind_spots = BlindSpots(traced.run);
    return absl::FailedPreconditionError(absl::StrCat(
        "no step was saved: ",
        traced.exit.status != 0 ? "the program " + Describe(traced.exit)
        : !blind_spots.empty()  ? blind_spots.front()
        : total.coverage().ops() == 0
            ? "no PyTorch op was seen"
            : "GradScaler skipped every step from the one asked for"));
  }
  std::vector<std::string> arguments = {"compare"};
  if (flags.json) arguments.emplace_back("--json");
  arguments.insert(arguments.end(), flags.replay_arguments.begin(),
                   flags.replay_arguments.end());
  arguments.insert(arguments.end(), {"--", flags.folder});
  return ReplayCommand(arguments);
}

}  // namespace nanhound
