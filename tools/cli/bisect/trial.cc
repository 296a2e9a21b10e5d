#include "tools/cli/bisect/trial.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "proto/base/file.h"
#include "proto/base/status_macros.h"
#include "proto/base/text.h"
#include "proto/io/fix.h"
#include "proto/print/phrases.h"
#include "proto/run/run.h"
#include "tools/cli/bisect/file_guard.h"
#include "tools/cli/bisect/replay_client.h"
#include "tools/cli/report/headline.h"

namespace nanhound {
namespace {

// A trial goes on for this many steps after the failing one, and a tenth more.
constexpr int64_t kStepsAfterFault = 10;

void Progress(const std::string& text) {
  std::cerr << "nanhound: " << Printable(text) << "\n";
}

// The lines that _trial.py left under `topic`.
std::vector<std::string> TrialNotes(const std::filesystem::path& folder,
                                    const char* topic) {
  return absl::StrSplit(ReadFile(folder / topic).value_or(""), '\n',
                        absl::SkipEmpty());
}

}  // namespace

const pb::Finding* TrialResult::incident() const {
  return !run.findings.empty() &&
                 run.findings.front().finding.severity() == pb::INCIDENT
             ? &run.findings.front().finding
             : nullptr;
}

std::string BriefFinding(const pb::Finding& finding) {
  if (finding.site().op().empty()) return DamagePhrase(finding);
  return absl::StrCat(DamagePhrase(finding), ", from ",
                      OpAtPlace(finding.site()));
}

std::vector<const RunFinding*> FindingsToTreat(const TrialResult& trial) {
  std::vector<const RunFinding*> findings;
  for (const RunFinding& found : trial.run.findings) {
    findings.push_back(&found);
    if (found.finding.severity() == pb::INCIDENT) break;
  }
  return findings;
}

bool IsCloseLoss(double loss, double reference) {
  return std::abs(loss - reference) <= 0.1 * std::abs(reference) + 0.05;
}

TrialRunner::TrialRunner(const BisectFlags& flags,
                         std::filesystem::path scratch)
    : flags_(flags),
      scratch_(std::move(scratch)),
      guard_(flags.allow_writes ? absl::OkStatus() : CheckFileGuard()),
      max_steps_(flags.max_steps) {
  if (!guard_.ok()) Progress(FilesNote());
}

std::string TrialRunner::FilesNote() const {
  if (flags_.allow_writes) return "The trials were free to change your files.";
  if (guard_.ok()) {
    return "No trial overwrote or deleted a file of yours, and the files that "
           "they made are removed. What they sent over the network stands.";
  }
  return absl::StrCat("This system cannot guard your files (", guard_.message(),
                      "), so a trial stops before Python code saves a "
                      "checkpoint, or overwrites "
                      "or deletes a file. New files and appended lines remain, "
                      "as does whatever "
                      "native code or another program writes. --allow-writes "
                      "lets trials go on.");
}

std::filesystem::path TrialRunner::Folder() const {
  return scratch_ / absl::StrCat("run-", trials_);
}

absl::Status TrialRunner::StopIf(int interrupt) {
  interrupt_ = interrupt;
  return interrupt == 0 ? absl::OkStatus()
                        : absl::CancelledError("interrupted");
}

void TrialRunner::Cover(const pb::Finding& finding) {
  if (flags_.max_steps != 0) return;
  const int64_t step = std::max(finding.step(), finding.damage().step());
  max_steps_ =
      std::max<uint64_t>(max_steps_, step + 1 + kStepsAfterFault + step / 10);
}

absl::StatusOr<pb::Options> TrialRunner::Prepare(const TrialPlan& plan) const {
  pb::Options options;
  NANHOUND_ASSIGN_OR_RETURN(*options.mutable_output_dir(),
                            OptionPath(Folder()));
  NANHOUND_RETURN_IF_ERROR(PrepareFolder(Folder()));
  options.set_keep_last_loss(true);
  options.set_max_steps(max_steps_);
  if (plan.fix.everything() || !plan.fix.fp32_sites().empty()) {
    options.set_fix_file(options.output_dir() + "/fix.json");
    NANHOUND_RETURN_IF_ERROR(WriteFix(plan.fix, options.fix_file()));
  }
  pb::Trial& trial = *options.mutable_trial();
  trial.set_folder(options.output_dir());
  trial.set_fp32_models(plan.fp32_models);
  trial.set_stop_before_saving(!guard_.ok());
  if (!plan.script.empty()) {
    trial.set_script(options.output_dir() + "/fix.py");
    NANHOUND_RETURN_IF_ERROR(WritePrivateFile(trial.script(), plan.script));
  }
  return options;
}

absl::StatusOr<TracedRun> TrialRunner::RunGuarded(
    const pb::Options& options) const {
  const Launch launch = {.command = flags_.command, .stdout_fd = STDERR_FILENO};
  if (flags_.allow_writes || !guard_.ok()) return RunTraced(options, launch);
  absl::StatusOr<TracedRun> traced;
  NANHOUND_RETURN_IF_ERROR(WithFileGuard(scratch_, Folder() / "copies", [&] {
    traced = RunTraced(options, launch);
  }));
  return traced;
}

absl::StatusOr<TrialResult> TrialRunner::Try(const TrialPlan& plan) {
  std::filesystem::remove_all(Folder());
  ++trials_;
  Progress(absl::StrCat("trial ", trials_, " (at most ", plan.most_left,
                        " left): the program ", plan.how,
                        max_steps_ == 0
                            ? ", until it fails or ends"
                            : ", for up to " + Count(max_steps_, "step")));
  NANHOUND_ASSIGN_OR_RETURN(const pb::Options options, Prepare(plan));
  NANHOUND_ASSIGN_OR_RETURN(TracedRun traced, RunGuarded(options));
  NANHOUND_RETURN_IF_ERROR(StopIf(traced.exit.interrupt));
  if (!traced.exit.start_error.empty()) {
    return absl::NotFoundError(traced.exit.start_error);
  }

  TrialResult result = {.exit = traced.exit,
                        .run = std::move(traced.run),
                        .models = TrialNotes(Folder(), "models"),
                        .apply_errors = TrialNotes(Folder(), "apply_errors")};
  // It has no origin to run in fp32. course.h says what a rising loss means.
  std::erase_if(result.run.findings, [](const RunFinding& found) {
    return found.finding.has_instability();
  });
  result.total = TotalSummary(result.run);
  for (const std::string& line : TrialNotes(Folder(), "losses")) {
    if (double loss = 0; absl::SimpleAtod(line, &loss)) {
      result.losses.push_back(loss);
      result.last_loss = loss;
    }
  }
  if (result.total.has_last_loss()) result.last_loss = result.total.last_loss();
  if (const auto files = TrialNotes(Folder(), "stopped"); !files.empty()) {
    result.stopped_before = files.front();
  }
  result.cut_short = flags_.max_steps == 0 && max_steps_ != 0 &&
                     std::cmp_greater_equal(result.total.steps(), max_steps_);
  return result;
}

absl::StatusOr<pb::Bisection> TrialRunner::Bisect(const TrialResult& trial,
                                                  const RunFinding& found,
                                                  const pb::Fix& from) {
  Progress("bisecting: " + BriefFinding(found.finding));
  pb::Bisection bisection;
  if (OriginOp(found.finding) == nullptr) {
    bisection.set_reason(absl::StrCat("the cause is ",
                                      CausePhrase(found.finding),
                                      ", with no op to run in fp32"));
    return bisection;
  }
  NANHOUND_ASSIGN_OR_RETURN(
      const ReplayReply reply,
      BisectSlice(Folder(), FindingNumber(trial.run, found), from, flags_));
  NANHOUND_RETURN_IF_ERROR(StopIf(reply.interrupt));
  bisection = reply.answer.bisection();
  if (reply.answer.has_error()) bisection.set_reason(reply.answer.error());
  return bisection;
}

}  // namespace nanhound
