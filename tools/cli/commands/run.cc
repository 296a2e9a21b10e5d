#include "proto/run/run.h"

#include <algorithm>
#include <csignal>
#include <iostream>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "proto/base/status_macros.h"
#include "proto/base/text.h"
#include "proto/io/fix.h"
#include "proto/names.h"
#include "proto/run/blind_spots.h"
#include "proto/slice.h"
#include "tools/cli/bisect/replay_client.h"
#include "tools/cli/commands/commands.h"
#include "tools/cli/process/traced_program.h"
#include "tools/cli/report/text_report.h"

namespace nanhound {
namespace {

constexpr int kNotCheckedStatus = 2;
constexpr int kNumericIncidentStatus = 3;

bool LeavesStatusAlone(const RunFlags& flags) {
  return flags.watch && flags.on_incident != "stop";
}

absl::StatusOr<pb::Options> ToOptions(const RunFlags& flags) {
  pb::Options options;
  NANHOUND_ASSIGN_OR_RETURN(*options.mutable_output_dir(),
                            OptionPath(flags.folder));
  if (flags.fix) {
    NANHOUND_RETURN_IF_ERROR(ReadFix(*flags.fix).status());
    NANHOUND_ASSIGN_OR_RETURN(*options.mutable_fix_file(),
                              OptionPath(*flags.fix));
  }
  if (flags.window) options.set_window_bytes(*flags.window);
  if (flags.slice) options.set_slice_bytes(*flags.slice);
  if (flags.history_every) options.set_history_every(*flags.history_every);
  options.set_watch(flags.watch);
  options.set_keep_going(flags.keep_going || LeavesStatusAlone(flags));
  options.set_skip_bad_steps(flags.on_incident == "skip");
  options.set_stop_at_first(flags.stop_at == "first");
  options.set_scan_every(flags.scan == "every");
  options.set_fp16_range(flags.fp16_range);
  options.set_no_tensors(flags.no_tensors);
  options.set_whole_step(flags.whole_step);
  options.set_eager(flags.eager);
  options.set_max_steps(flags.max_steps);
  options.set_verdict_delay(flags.verdict_delay);
  return options;
}

bool IsNumericIncident(const RunFinding& found) {
  return found.finding.severity() == pb::INCIDENT &&
         IsNumeric(found.finding.kind());
}

// Leaves the verdict on the first instability's step beside its trace, for the
// report. If that fails, the report gives the command instead.
void CompareSavedStep(const Run& run) {
  const auto found = std::find_if(
      run.findings.begin(), run.findings.end(), [](const RunFinding& other) {
        return other.finding.has_instability() &&
               TouchesLowPrecision(other.finding.slice());
      });
  if (found == run.findings.end()) return;
  std::cerr << "nanhound: comparing step "
            << found->finding.instability().saved_step() << " with fp32\n";
  std::vector<std::string> arguments = {
      "compare", "--verdict", "--finding",
      absl::StrCat(FindingNumber(run, *found)), "--"};
  for (const auto& trace : run.traces) arguments.push_back(trace->path());
  AskReplay(std::move(arguments)).IgnoreError();
}

}  // namespace

absl::StatusOr<int> RunCommand(const RunFlags& flags) {
  NANHOUND_ASSIGN_OR_RETURN(const pb::Options options, ToOptions(flags));
  NANHOUND_ASSIGN_OR_RETURN(const TracedRun traced,
                            RunTraced(options, {.command = flags.command}));
  // A closed stderr must not replace the program's status.
  std::signal(SIGPIPE, SIG_IGN);
  if (!traced.exit.start_error.empty()) {
    std::cerr << "nanhound: " << Printable(traced.exit.start_error) << "\n";
    return traced.exit.status;
  }

  const std::vector<RunFinding>& findings = traced.run.findings;
  if (!findings.empty()) std::cerr << "\n";
  // A job that is being ended may have only seconds left.
  if (traced.exit.interrupt == 0 && traced.exit.signal == 0)
    CompareSavedStep(traced.run);
  std::cerr << TextReport(traced.run, {.paths = {flags.folder}});
  // If the tracer was blind, that is why the fix matched nothing.
  const bool blind = !BlindSpots(traced.run).empty();
  const absl::Status fix_used =
      flags.fix && !blind
          ? CheckFixWasUsed(*flags.fix, TotalSummary(traced.run))
          : absl::OkStatus();
  if (!fix_used.ok()) std::cerr << "nanhound: " << fix_used.message() << "\n";
  const bool own_status = LeavesStatusAlone(flags);
  if (!own_status &&
      std::any_of(findings.begin(), findings.end(), IsNumericIncident)) {
    return kNumericIncidentStatus;
  }
  if (traced.exit.signal != 0) DieBy(traced.exit.signal);
  if (traced.exit.status != 0) return traced.exit.status;
  return (blind && !own_status) || !fix_used.ok() ? kNotCheckedStatus : 0;
}

}  // namespace nanhound
