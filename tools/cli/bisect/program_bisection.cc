#include "tools/cli/bisect/program_bisection.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <iostream>
#include <set>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "proto/base/private_file.h"
#include "proto/base/status_macros.h"
#include "proto/base/text.h"
#include "proto/io/fix.h"
#include "proto/print/phrases.h"
#include "proto/run/run_facts.h"
#include "tools/cli/bisect/replay_client.h"
#include "tools/cli/process/traced_program.h"
#include "tools/cli/report/headline.h"

namespace nanhound {
namespace {

void Progress(const std::string& text) {
  std::cerr << "nanhound: " << Printable(text) << "\n";
}

std::string Brief(const pb::Finding& finding) {
  if (finding.site().op().empty()) return DamagePhrase(finding);
  return absl::StrCat(DamagePhrase(finding), ", from ",
                      OpAtPlace(finding.site()));
}

bool HasIncident(const Run& run) {
  return !run.findings.empty() &&
         run.findings.front().finding.severity() == pb::INCIDENT;
}

std::optional<double> LastLoss(const Run& run) {
  const pb::Summary total = TotalSummary(run);
  if (!total.has_last_loss()) return std::nullopt;
  return total.last_loss();
}

bool Close(double loss, double reference) {
  return std::abs(loss - reference) <= 0.1 * std::abs(reference) + 0.05;
}

class Search {
 public:
  Search(const BisectFlags& flags, std::filesystem::path scratch,
         FixOutcome& outcome)
      : flags_(flags), scratch_(std::move(scratch)), outcome_(outcome) {}

  // Returns the reason for the verdict, which it leaves in the outcome.
  absl::StatusOr<std::string> Go() {
    while (true) {
      const int sites = outcome_.fix.fp32_sites_size();
      NANHOUND_ASSIGN_OR_RETURN(
          const TracedRun traced,
          RunProgram(outcome_.fix,
                     sites == 0 ? "as it is"
                                : "with " + Count(sites, "site") + " in fp32"));
      outcome_.last_loss = LastLoss(traced.run);
      if (outcome_.runs < flags_.max_runs) {
        NANHOUND_ASSIGN_OR_RETURN(const bool extended, ExtendFix(traced.run));
        if (extended) continue;
      } else {
        obstacle_ = absl::StrCat("the limit of ", Count(flags_.max_runs, "run"),
                                 " is spent; raise --max-runs");
      }
      if (auto objection = Objection(traced)) {
        return GiveUp(traced.run, *objection);
      }
      for (const RunFinding& found : traced.run.findings) {
        outcome_.warnings.push_back(Brief(found.finding));
      }
      return CompareWithFp32();
    }
  }

 private:
  std::filesystem::path RunFolder() const {
    return scratch_ / absl::StrCat("run-", outcome_.runs);
  }

  absl::Status StopIf(int interrupt) {
    outcome_.interrupt = interrupt;
    return interrupt == 0 ? absl::OkStatus()
                          : absl::CancelledError("interrupted");
  }

  absl::StatusOr<TracedRun> RunProgram(const pb::Fix& fix,
                                       const std::string& how) {
    // Each trace may hold gigabytes, and is of no use once it is bisected.
    std::filesystem::remove_all(RunFolder());
    ++outcome_.runs;
    Progress(absl::StrCat("run ", outcome_.runs, ": the program ", how));
    pb::Options options;
    NANHOUND_ASSIGN_OR_RETURN(*options.mutable_output_dir(),
                              OptionPath(RunFolder()));
    options.set_keep_last_loss(true);
    options.set_max_steps(flags_.max_steps);
    if (fix.everything() || !fix.fp32_sites().empty()) {
      options.set_fix_file(scratch_ / "fix.json");
      NANHOUND_RETURN_IF_ERROR(WriteFix(fix, options.fix_file()));
    }
    NANHOUND_ASSIGN_OR_RETURN(TracedRun traced,
                              RunTraced(options, {.command = flags_.command,
                                                  .stdout_fd = STDERR_FILENO}));
    NANHOUND_RETURN_IF_ERROR(StopIf(traced.exit.interrupt));
    if (!traced.exit.start_error.empty()) {
      return absl::NotFoundError(traced.exit.start_error);
    }
    return traced;
  }

  // Adds the sites that cure the first incident, or failing one, the first
  // warning that can be cured. Returns whether there were any.
  absl::StatusOr<bool> ExtendFix(const Run& run) {
    for (const RunFinding& found : run.findings) {
      const pb::Finding& finding = found.finding;
      Progress("bisecting: " + Brief(finding));
      SliceBisection slice;
      if (OriginOp(finding) == nullptr) {
        slice.reason = absl::StrCat("the cause is ", CausePhrase(finding),
                                    ", with no op to run in fp32");
      } else {
        NANHOUND_ASSIGN_OR_RETURN(
            slice, BisectSlice(RunFolder(), FindingNumber(run, found),
                               outcome_.fix, flags_));
        NANHOUND_RETURN_IF_ERROR(StopIf(slice.interrupt));
      }
      // Where the slice is too short to tell, the next run will.
      if (slice.fp32_cures != false && AddSites(slice.fix)) {
        outcome_.advice = slice.advice;
        treated_incident_ |= finding.severity() == pb::INCIDENT;
        treated_.insert(FixKey(finding.site()));
        return true;
      }
      if (&found == &run.findings.front()) NoteObstacle(slice);
      if (finding.severity() == pb::INCIDENT) break;
    }
    return false;
  }

  bool AddSites(const pb::Fix& proposal) {
    std::set<std::string> keys;
    for (const pb::Site& site : outcome_.fix.fp32_sites()) {
      keys.insert(FixKey(site));
    }
    bool added = false;
    for (const pb::Site& site : proposal.fp32_sites()) {
      if (!keys.insert(FixKey(site)).second) continue;
      Progress("adding " + OpAtPlace(site));
      *outcome_.fix.add_fp32_sites() = site;
      added = true;
    }
    return added;
  }

  void NoteObstacle(const SliceBisection& slice) {
    obstacle_ = std::string(absl::StripSuffix(slice.reason, "."));
    if (slice.fp32_cures == true) {
      obstacle_ = absl::StrCat("bisecting it adds no site (", obstacle_, ")");
    }
    if (slice.fp32_cures == false) outcome_.fp32_cures = false;
    for (const std::string& sentence : slice.advice) {
      std::vector<std::string>& advice = outcome_.advice;
      if (std::find(advice.begin(), advice.end(), sentence) == advice.end()) {
        advice.push_back(sentence);
      }
    }
  }

  // Why the last run does not count as cured, if it does not.
  std::optional<std::string> Objection(const TracedRun& traced) const {
    const bool fixed = !outcome_.fix.fp32_sites().empty();
    const std::string prefix = fixed ? "with the fix, " : "";
    for (const RunFinding& found : traced.run.findings) {
      const pb::Finding& finding = found.finding;
      const bool was_the_point =
          !treated_incident_ &&
          (treated_.empty() || treated_.contains(FixKey(finding.site())));
      if (finding.severity() == pb::INCIDENT || was_the_point) {
        return absl::StrCat(prefix, Brief(finding), "; ", obstacle_);
      }
    }
    if (traced.exit.status != 0) {
      return absl::StrCat(prefix, "the program ", Describe(traced.exit),
                          ", with no incident");
    }
    if (!traced.run.problems.empty()) {
      return "a trace could not be read: " + traced.run.problems.front();
    }
    const pb::Summary total = TotalSummary(traced.run);
    if (!fixed) {
      return absl::StrCat("the program ran with no finding in ",
                          Count(total.coverage().ops(), "op"),
                          ", so there is nothing to fix");
    }
    if (total.promoted_ops() == 0) {
      return "the fault did not recur, but the fix ran no op in fp32, so it "
             "proves nothing";
    }
    return std::nullopt;
  }

  // A slice starts from tensors as they were, so it cannot see what rounded
  // them.
  bool MayBeEarlierRounding(const Run& run) const {
    if (outcome_.fp32_cures != false || !HasIncident(run) ||
        outcome_.runs >= flags_.max_runs) {
      return false;
    }
    const pb::Finding& finding = run.findings.front().finding;
    return (finding.kind() == pb::KIND_INF || finding.kind() == pb::KIND_NAN) &&
           absl::EndsWith(finding.dtype(), "float16");
  }

  absl::StatusOr<std::string> GiveUp(const Run& run, std::string objection) {
    if (!MayBeEarlierRounding(run)) return objection;
    NANHOUND_ASSIGN_OR_RETURN(const bool clean_in_fp32, RunInFp32());
    if (!clean_in_fp32) return objection;
    outcome_.fp32_cures = true;
    outcome_.advice = {
        "Keep buffers, constants and data in float32 on their way to this op: "
        "model.half() and model.to(dtype) also round a model's buffers."};
    return absl::StrCat(Brief(run.findings.front().finding),
                        "; the program runs clean with every op in fp32, but "
                        "the precision was lost before the slice began");
  }

  // Whether the program runs clean with every op in fp32.
  absl::StatusOr<bool> RunInFp32() {
    pb::Fix everything;
    everything.set_everything(true);
    NANHOUND_ASSIGN_OR_RETURN(
        const TracedRun reference,
        RunProgram(everything, "all in fp32, as a reference"));
    if (reference.exit.status != 0 || HasIncident(reference.run)) return false;
    outcome_.fp32_last_loss = LastLoss(reference.run);
    return true;
  }

  absl::StatusOr<std::string> CompareWithFp32() {
    NANHOUND_ASSIGN_OR_RETURN(const bool has_reference, RunInFp32());
    const std::optional<double> loss = outcome_.last_loss;
    const std::optional<double> wanted = outcome_.fp32_last_loss;

    const std::string clean =
        outcome_.warnings.empty()
            ? "with the fix the program runs clean"
            : absl::StrCat("with the fix the program runs to its end, with ",
                           Count(outcome_.warnings.size(), "warning"), " left");
    outcome_.verified = !loss || !wanted || Close(*loss, *wanted);
    outcome_.fp32_cures = true;
    if (!loss || !wanted) {
      return absl::StrCat(clean,
                          "; its loss was not compared with fp32, because ",
                          has_reference ? "a run had no last loss"
                                        : "the reference run failed");
    }
    return absl::StrCat(clean, outcome_.verified ? ", and" : ", but",
                        " its last loss is ", Number(*loss), " against ",
                        Number(*wanted), " in fp32");
  }

  const BisectFlags& flags_;
  const std::filesystem::path scratch_;
  FixOutcome& outcome_;
  std::set<std::string> treated_;  // Origins for which sites were added.
  bool treated_incident_ = false;
  std::string obstacle_;  // Why the last run's first finding got no site.
};

}  // namespace

absl::StatusOr<FixOutcome> SearchForFix(const BisectFlags& flags) {
  FixOutcome outcome;
  if (!flags.from.empty()) {
    NANHOUND_ASSIGN_OR_RETURN(const pb::Fix from, ReadFix(flags.from));
    *outcome.fix.mutable_fp32_sites() = from.fp32_sites();
  }
  NANHOUND_ASSIGN_OR_RETURN(const auto scratch, ScratchFolder::Create());
  const absl::StatusOr<std::string> reason =
      Search(flags, scratch->path(), outcome).Go();
  if (outcome.interrupt != 0) return outcome;
  NANHOUND_ASSIGN_OR_RETURN(outcome.reason, reason);
  return outcome;
}

}  // namespace nanhound
