#include "tools/cli/bisect/program_bisection.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "proto/base/file.h"
#include "proto/base/status_macros.h"
#include "proto/io/fix.h"
#include "proto/names.h"
#include "proto/print/fix_advice.h"
#include "proto/print/fix_script.h"
#include "proto/print/phrases.h"
#include "proto/run/blind_spots.h"
#include "tools/cli/bisect/course.h"
#include "tools/cli/bisect/trial.h"

namespace nanhound {
namespace {

// The fp32 reference, and the trials of fix.py.
constexpr int kMaxProofTrials = 1 + kMaxScriptTrials;

constexpr char kDivergenceAdvice[] =
    "Find why the run diverges: look at the learning rate and the data around "
    "that step, and at `nanhound report` for the values that grow. (Untested.)";

std::optional<std::string> TrialLeftCourse(const TrialResult& trial) {
  // The losses of an evaluation come in no meaningful order.
  if (trial.total.steps() == 0) return std::nullopt;
  return LeftCourse(trial.losses, trial.total.steps());
}

// The same, up to the first finding, whose own effect on the loss is no
// evidence.
std::optional<std::string> LeftCourseBeforeFault(const TrialResult& trial) {
  const int64_t steps = trial.total.steps();
  if (steps == 0) return std::nullopt;
  int64_t first = steps;
  for (const RunFinding& found : trial.run.findings) {
    first = std::clamp<int64_t>(found.finding.step(), 0, first);
  }
  std::vector<double> losses = trial.losses;
  losses.resize(losses.size() * first / steps);
  return LeftCourse(losses, first);
}

std::optional<std::string> OriginKeepsGrowing(const RunFinding& found) {
  if (found.finding.kind() != pb::KIND_OVERFLOW) return std::nullopt;
  for (const pb::History& history : found.trace->summary().history()) {
    if (history.site().phase() == found.finding.site().phase() &&
        FixKey(history.site()) == FixKey(found.finding.site())) {
      return KeepsGrowing(history);
    }
  }
  return std::nullopt;
}

class Search {
 public:
  Search(const BisectFlags& flags, TrialRunner& runner, FixOutcome& outcome)
      : flags_(flags), runner_(runner), outcome_(outcome) {}

  // Returns the reason for the verdict, which it leaves in the outcome.
  absl::StatusOr<std::string> Go() {
    while (true) {
      NANHOUND_ASSIGN_OR_RETURN(const TrialResult trial, TrySites());
      const std::optional<std::string> departure = TrialLeftCourse(trial);
      if (departure && HasSites())
        return Diverges(*departure + ", with the fix too");
      if (!HasSites()) early_departure_ = LeftCourseBeforeFault(trial);
      if (runner_.trials() < flags_.max_runs) {
        NANHOUND_ASSIGN_OR_RETURN(const bool extended, ExtendFix(trial));
        if (extended) continue;
      } else {
        obstacle_ = absl::StrCat("the limit of ", Count(flags_.max_runs, "run"),
                                 " is spent; raise --max-runs");
      }
      if (auto objection = Objection(trial)) {
        if (departure) absl::StrAppend(&*objection, "; ", *departure);
        return GiveUp(trial, *objection);
      }
      if (early_departure_) {
        return absl::StrCat(
            "before any value was non-finite, ", *early_departure_,
            ". With the fix it did not, but that may be chance: any change of "
            "rounding moves an unstable run");
      }
      if (growth_ && trial.cut_short) {
        return Diverges(
            absl::StrCat("fp32 only postpones the fault: ", *growth_,
                         "; a larger --max-steps puts that to the test"));
      }
      for (const RunFinding& found : trial.run.findings) {
        outcome_.warnings.push_back(BriefFinding(found.finding));
      }
      return Prove();
    }
  }

 private:
  bool HasSites() const { return !outcome_.fix.fp32_sites().empty(); }

  absl::StatusOr<TrialResult> TrySites() {
    NANHOUND_ASSIGN_OR_RETURN(
        TrialResult trial,
        runner_.Try(
            {.how = HasSites()
                        ? absl::StrCat(
                              "with ",
                              Count(outcome_.fix.fp32_sites_size(), "site"),
                              " in fp32")
                        : "as it is",
             .most_left =
                 flags_.max_runs - runner_.trials() - 1 + kMaxProofTrials,
             .fix = outcome_.fix}));
    outcome_.last_loss = trial.last_loss;
    outcome_.steps = trial.total.steps();
    outcome_.cut_short = trial.cut_short;
    return trial;
  }

  // Adds the sites that cure the first incident, or failing one, those that
  // cure warnings. Returns whether there were any.
  absl::StatusOr<bool> ExtendFix(const TrialResult& trial) {
    bool extended = false;
    for (const RunFinding* found : FindingsToTreat(trial)) {
      NANHOUND_ASSIGN_OR_RETURN(const pb::Bisection slice,
                                runner_.Bisect(trial, *found, outcome_.fix));
      // Where the slice is too short to tell, the next trial will.
      if ((!slice.has_fp32_cures() || slice.fp32_cures()) &&
          AddSites(slice.fix())) {
        NoteTreated(*found, slice);
        extended = true;
      } else if (found == &trial.run.findings.front()) {
        NoteObstacle(slice);
      }
    }
    for (const RunFinding& found : trial.run.findings) {
      if (extended) runner_.Cover(found.finding);
    }
    return extended;
  }

  void NoteTreated(const RunFinding& found, const pb::Bisection& slice) {
    const bool incident = found.finding.severity() == pb::INCIDENT;
    if (incident || treated_.empty()) {
      first_modules_ = outcome_.fix.plain().fp32_modules();
    }
    outcome_.advice.clear();
    outcome_.remedies.Clear();
    AddAdvice(slice);
    treated_incident_ |= incident;
    treated_.insert(FixKey(found.finding.site()));
    if (!growth_) growth_ = OriginKeepsGrowing(found);
  }

  bool AddSites(const pb::Fix& proposal) {
    std::set<std::string> keys;
    for (const pb::Site& site : outcome_.fix.fp32_sites()) {
      keys.insert(FixKey(site));
    }
    bool added = false;
    for (const pb::Site& site : proposal.fp32_sites()) {
      if (!keys.insert(FixKey(site)).second) continue;
      *outcome_.fix.add_fp32_sites() = site;
      added = true;
    }
    if (added) *outcome_.fix.mutable_plain() = proposal.plain();
    return added;
  }

  // The plan for plain PyTorch may still change, so its wording is left out.
  void AddAdvice(const pb::Bisection& slice) {
    const std::vector<std::string> plain = PlainAdvice(slice.fix().plain());
    outcome_.remedies.MergeFrom(slice.remedies());
    for (const std::string& sentence : slice.advice()) {
      if (!absl::c_linear_search(plain, sentence) &&
          !absl::c_linear_search(outcome_.advice, sentence)) {
        outcome_.advice.push_back(sentence);
      }
    }
  }

  void NoteObstacle(const pb::Bisection& slice) {
    obstacle_ = std::string(absl::StripSuffix(slice.reason(), "."));
    if (slice.fp32_cures()) {
      obstacle_ = absl::StrCat("bisecting it adds no site (", obstacle_, ")");
    } else if (slice.has_fp32_cures()) {
      outcome_.fp32_cures = false;
    }
    AddAdvice(slice);
  }

  std::string Diverges(const std::string& evidence) {
    outcome_.fp32_cures = false;
    outcome_.advice = {kDivergenceAdvice};
    outcome_.remedies.Clear();
    outcome_.fix.clear_plain();
    return "the run is diverging, and low precision is only where that shows "
           "first: " +
           evidence;
  }

  // Why the last trial does not count as cured, if it does not.
  std::optional<std::string> Objection(const TrialResult& trial) const {
    const std::string prefix = HasSites() ? "with the fix, " : "";
    for (const RunFinding& found : trial.run.findings) {
      const pb::Finding& finding = found.finding;
      const bool was_the_point =
          !treated_incident_ &&
          (treated_.empty() || treated_.contains(FixKey(finding.site())));
      if (finding.severity() == pb::INCIDENT || was_the_point) {
        return absl::StrCat(prefix, BriefFinding(finding), "; ", obstacle_);
      }
    }
    if (trial.exit.status != 0) {
      return absl::StrCat(prefix, "the program ", Describe(trial.exit),
                          ", with no incident");
    }
    if (const auto spots = BlindSpots(trial.run); !spots.empty()) {
      return "the trial was not fully checked: " + spots.front();
    }
    if (!HasSites() && !trial.stopped_before.empty()) {
      return absl::StrCat("the trial was stopped before it saved ",
                          trial.stopped_before, ", with no finding until then");
    }
    if (!HasSites()) {
      return absl::StrCat("the program ran with no finding in ",
                          Count(trial.total.coverage().ops(), "op"),
                          ", so there is nothing to fix");
    }
    if (trial.total.promoted_ops() == 0) {
      return absl::StrCat(
          "the fault did not recur, but the fix ran no op in fp32, so it "
          "proves nothing",
          treated_.empty()
              ? ": " + flags_.from + " matches no site of the program"
              : "");
    }
    return std::nullopt;
  }

  // A slice starts from tensors as they were, so it cannot see what rounded
  // them.
  bool MayBeEarlierRounding(const TrialResult& trial) const {
    const pb::Finding* finding = trial.incident();
    return outcome_.fp32_cures == false && finding != nullptr &&
           runner_.trials() < flags_.max_runs &&
           (finding->kind() == pb::KIND_INF ||
            finding->kind() == pb::KIND_NAN) &&
           absl::EndsWith(finding->dtype(), "float16");
  }

  absl::StatusOr<std::string> GiveUp(const TrialResult& trial,
                                     std::string objection) {
    if (!MayBeEarlierRounding(trial)) return objection;
    runner_.Cover(*trial.incident());
    NANHOUND_ASSIGN_OR_RETURN(const TrialResult reference, TryFp32(0));
    if (!IsClean(reference)) return objection;
    outcome_.fp32_cures = true;
    outcome_.advice = {
        "Keep buffers, constants and data in float32 on their way to this op: "
        "model.half() and model.to(dtype) also round a model's buffers."};
    return absl::StrCat(BriefFinding(*trial.incident()),
                        "; the program runs clean with every op in fp32, but "
                        "the precision was lost before the slice began");
  }

  static bool IsClean(const TrialResult& trial) {
    return trial.exit.status == 0 && trial.incident() == nullptr;
  }

  absl::StatusOr<TrialResult> TryFp32(int most_left) {
    // Promotion leaves dtypes as they look, so code that tests for fp16, as T5
    // does to clamp, would still take that path. Hence the models' .float().
    TrialPlan plan = {.how = "all in fp32, as a reference",
                      .most_left = most_left,
                      .fp32_models = ChangesModel(outcome_.fix.plain())};
    plan.fix.set_everything(true);
    NANHOUND_ASSIGN_OR_RETURN(TrialResult reference, runner_.Try(plan));
    if (IsClean(reference)) outcome_.fp32_last_loss = reference.last_loss;
    return reference;
  }

  absl::StatusOr<std::string> Prove() {
    NANHOUND_ASSIGN_OR_RETURN(
        const TrialResult reference,
        TryFp32(CanProveScript(outcome_.fix.plain()) ? kMaxScriptTrials : 0));
    if (const pb::Finding* incident = reference.incident();
        incident != nullptr && IsNumeric(incident->kind())) {
      outcome_.fp32_cures = false;
      return absl::StrCat(
          "the fix only puts the fault off: with every op in fp32, ",
          BriefFinding(*incident));
    }
    const std::optional<double> loss = outcome_.last_loss;
    const std::optional<double> wanted = outcome_.fp32_last_loss;
    pb::PlainFix lean = outcome_.fix.plain();
    if (!first_modules_.empty()) *lean.mutable_fp32_modules() = first_modules_;
    NANHOUND_ASSIGN_OR_RETURN(
        outcome_.script,
        ProveScript(runner_, lean, wanted, outcome_.warnings.size()));
    if (outcome_.script.proved)
      *outcome_.fix.mutable_plain() = outcome_.script.plain;

    const std::string clean =
        outcome_.warnings.empty()
            ? "with the fix the program runs clean"
            : absl::StrCat("with the fix the program runs on, with ",
                           Count(outcome_.warnings.size(), "warning"), " left");
    const bool close = !loss || !wanted || IsCloseLoss(*loss, *wanted);
    outcome_.verified = close || outcome_.script.proved;
    outcome_.fp32_cures = true;
    if (!loss || !wanted) {
      return absl::StrCat(clean,
                          "; its loss was not compared with fp32, because ",
                          IsClean(reference) ? "a run had no last loss"
                                             : "the reference run failed");
    }
    const std::string against =
        absl::StrCat(" against ", Number(*wanted), " in fp32");
    const std::optional<double> with_script = outcome_.script.last_loss;
    if (!with_script) {
      return absl::StrCat(clean, close ? ", and" : ", but",
                          " its last loss is ", Number(*loss), against);
    }
    const double error = std::abs(*loss - *wanted);
    outcome_.prefer_script =
        !close || (error > 0.01 * std::abs(*wanted) &&
                   error > 4 * std::abs(*with_script - *wanted));
    return absl::StrCat(clean, ", and its last loss is ", Number(*with_script),
                        " with fix.py and ", Number(*loss),
                        " with `run --fix`,", against,
                        outcome_.prefer_script ? "; so use fix.py" : "");
  }

  const BisectFlags& flags_;
  TrialRunner& runner_;
  FixOutcome& outcome_;
  std::set<std::string> treated_;  // Origins for which sites were added.
  bool treated_incident_ = false;
  // fix.py starts from these. Later warnings often follow from the first, and
  // vanish once its result really is float32.
  google::protobuf::RepeatedPtrField<std::string> first_modules_;
  std::optional<std::string> growth_;           // Of one of those origins.
  std::optional<std::string> early_departure_;  // Of the program as it is.
  std::string obstacle_;  // Why the last trial's first finding got no site.
};

}  // namespace

absl::StatusOr<FixOutcome> SearchForFix(const BisectFlags& flags) {
  FixOutcome outcome;
  if (!flags.from.empty()) {
    NANHOUND_ASSIGN_OR_RETURN(outcome.fix, ReadFix(flags.from));
    outcome.fix.clear_everything();
  }
  NANHOUND_ASSIGN_OR_RETURN(const auto scratch, ScratchFolder::Create());
  TrialRunner runner(flags, scratch->path());
  const absl::StatusOr<std::string> reason =
      Search(flags, runner, outcome).Go();
  outcome.runs = runner.trials();
  outcome.files = runner.FilesNote();
  outcome.interrupt = runner.interrupt();
  if (outcome.interrupt != 0) return outcome;
  NANHOUND_ASSIGN_OR_RETURN(outcome.reason, reason);
  return outcome;
}

}  // namespace nanhound
