// Bisection runs the user's real job several times. Each such trial must end
// soon after the failing step, and leave the user's files as they were.
#ifndef NANHOUND_TOOLS_CLI_BISECT_TRIAL_H_
#define NANHOUND_TOOLS_CLI_BISECT_TRIAL_H_

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/options.pb.h"
#include "proto/replay.pb.h"
#include "tools/cli/bisect/options.h"
#include "tools/cli/process/traced_program.h"

namespace nanhound {

struct TrialPlan {
  std::string how;     // For the progress line: "as it is".
  int most_left = 0;   // The trials that may follow it, for the same.
  pb::Fix fix;         // For the tracer to apply.
  std::string script;  // The source of a fix.py to apply.
  bool fp32_models = false;
};

struct TrialResult {
  Exit exit;
  Run run;
  pb::Summary total;
  std::vector<double> losses;
  std::optional<double> last_loss;
  std::vector<std::string>
      models;  // The classes that the script was applied to.
  std::vector<std::string> apply_errors;  // What the script raised.
  std::string stopped_before;             // A file that it was about to save.
  bool cut_short = false;  // It reached the limit that TrialRunner chose.

  // Null if there is none.
  const pb::Finding* incident() const;
};

// "the loss became NaN, from aten::mul at train.py:21".
std::string BriefFinding(const pb::Finding& finding);

// The first incident, or failing one, the warnings.
std::vector<const RunFinding*> FindingsToTreat(const TrialResult& trial);

// Whether a loss counts as that of the fp32 reference.
bool IsCloseLoss(double loss, double reference);

// Runs trials one after another. Progress and the program's own output go to
// stderr. `flags` must outlive it. After a signal, methods fail, and
// interrupt() says which it was.
class TrialRunner {
 public:
  TrialRunner(const BisectFlags& flags, std::filesystem::path scratch);

  // Deletes the traces of the trial before, which may hold gigabytes.
  absl::StatusOr<TrialResult> Try(const TrialPlan& plan);

  // Bisects a finding of the latest trial, with the sites of `from` promoted.
  // If that cannot be done, the result has only a reason.
  absl::StatusOr<pb::Bisection> Bisect(const TrialResult& trial,
                                       const RunFinding& found,
                                       const pb::Fix& from);

  // Makes later trials go on until a little after `finding`.
  void Cover(const pb::Finding& finding);

  int trials() const { return trials_; }
  int interrupt() const { return interrupt_; }
  // What became of the user's files, in a sentence.
  std::string FilesNote() const;

 private:
  std::filesystem::path Folder() const;
  absl::StatusOr<pb::Options> Prepare(const TrialPlan& plan) const;
  absl::StatusOr<TracedRun> RunGuarded(const pb::Options& options) const;
  absl::Status StopIf(int interrupt);

  const BisectFlags& flags_;
  const std::filesystem::path scratch_;
  const absl::Status guard_;  // Why files cannot be guarded, if so.
  uint64_t max_steps_;
  int trials_ = 0;
  int interrupt_ = 0;
};

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_BISECT_TRIAL_H_
