#include "replay/remedy_search.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "proto/base/status_macros.h"
#include "proto/print/phrases.h"
#include "proto/slice.h"
#include "replay/candidate.h"
#include "replay/evidence.h"
#include "replay/execution.h"
#include "replay/measure.h"

namespace nanhound::replay {
namespace {

constexpr size_t kMaxRemedies = 4;
// How many times larger than their finite neighbours the cured elements may be
// before that is worth a remark, and before it counts against the remedy.
constexpr double kNotableGrowth = 10;
constexpr double kExcessiveGrowth = 100;
// A value whose square fp32 cannot hold.
constexpr double kRunawayMagnitude = 0x1p64;

// An output of an op, just after that op ran.
struct Probe {
  int op = -1;
  int output = 0;
};

// What a run gave if it was free of the fault.
struct CuredRun {
  at::Tensor partly_bad;  // At the probes of the same names.
  at::Tensor end;
};

enum class Grade {
  kGood,
  kSecondBest,
  kLastResort,  // See pb::Remedy.
};

struct Graded {
  Grade grade;
  pb::Remedy remedy;
};

std::string Percent(double share) {
  return absl::StrCat(share < 1e-4 ? "under 0.01"
                      : share < 1  ? Number(100 * share, 2)
                                   : Number(100 * share, 3),
                      "%");
}

// Applies the candidate to the op that `run` has prepared. False if it throws,
// as a mask does that fits only one of the line's calls.
bool ChangeArguments(const Candidate& candidate, int op, Execution& run) {
  try {
    for (const Use& use : candidate.uses) {
      if (use.op != op || !candidate.change) continue;
      c10::IValue* value = run.Argument(use.argument);
      if (value == nullptr) return false;
      *value = candidate.change(*value);
    }
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error&) {
    return false;
  }
  return true;
}

class RemedySearch {
 public:
  RemedySearch(const pb::Finding& finding, LoadedSlice& loaded, bool fp32_cures)
      : loaded_(loaded),
        slice_(loaded.slice()),
        origin_(OriginIndex(slice_)),
        fp32_cures_(fp32_cures),
        evidence_(finding, loaded) {}

  absl::StatusOr<std::vector<pb::Remedy>> Run();

 private:
  absl::Status StudyRecording();
  void PlaceProbes(int op, Execution& run);
  bool EndsBadly(int op, Execution& run) const;
  Stats MeasureOutputs(int op, Execution& run) const;
  absl::StatusOr<std::optional<CuredRun>> Try(const Candidate& candidate,
                                              PrecisionPlan plan = {});
  double Growth(const CuredRun& run) const;
  double AllowedError() const;
  std::optional<Graded> Judge(const Candidate& candidate,
                              const CuredRun& run) const;
  std::optional<Graded> JudgeFp64() const;
  absl::StatusOr<std::optional<Graded>> BestOf(const Variants& variants);

  LoadedSlice& loaded_;
  const pb::Slice& slice_;
  const int origin_;
  const bool fp32_cures_;
  Evidence evidence_;

  // As recorded.
  int64_t bad_at_origin_ = 0;
  bool ends_badly_ = false;
  // The last value of the chain that has both non-finite elements and others
  // that are not 0. It shows what a remedy does to what was right already, and
  // how the cured elements compare with those.
  Probe partly_bad_;
  at::Tensor recorded_partly_bad_;
  double usual_magnitude_ = 1;
  Probe end_;  // The chain's last value.

  // The run in the narrowest precision that is free of the fault, if any is.
  std::optional<CuredRun> reference_;
};

Stats RemedySearch::MeasureOutputs(int op, Execution& run) const {
  const int outputs = slice_.ops(op).outputs_size();
  Meter meter;
  for (int output = 0;
       output <
       (loaded_.info(op).has_scratch() ? std::min(outputs, 1) : outputs);
       ++output) {
    meter.Add(run.Widened(output), {});
  }
  return meter.stats();
}

bool RemedySearch::EndsBadly(int op, Execution& run) const {
  return absl::c_any_of(slice_.sinks(), [&](const pb::Slice::Sink& sink) {
    return std::cmp_equal(sink.op(), op) &&
           Measure(run.Widened(static_cast<int>(sink.output()))).non_finite() >
               0;
  });
}

void RemedySearch::PlaceProbes(int op, Execution& run) {
  // An optimizer turns any finite gradient into a small step, so its results
  // would hide whatever a remedy did to the gradient.
  if (!slice_.ops(op).on_chain() ||
      (slice_.ops(op).site().phase() == pb::OPTIMIZER &&
       OriginOf(slice_).site().phase() != pb::OPTIMIZER)) {
    return;
  }
  // Backwards, since an op's first output is its main one.
  for (int output = slice_.ops(op).outputs_size() - 1; output >= 0; --output) {
    const at::Tensor value = run.Widened(output);
    if (!IsFloatOrComplex(value)) continue;
    const Stats stats = Measure(value);
    if (stats.non_finite() > 0 || end_.op != op) end_ = {op, output};
    if (stats.non_finite() == 0 || stats.max_abs == 0) continue;
    partly_bad_ = {op, output};
    recorded_partly_bad_ = value.clone();
    usual_magnitude_ = stats.max_abs;
  }
}

absl::Status RemedySearch::StudyRecording() {
  Execution run(loaded_, {});
  for (int op = 0; op < slice_.ops_size(); ++op) {
    NANHOUND_RETURN_IF_ERROR(run.Prepare());
    evidence_.NoteArguments(op, run);
    if (op == origin_) {
      // The measure of growth, unless some result is partly finite.
      for (const at::Tensor& input : run.Inputs()) {
        usual_magnitude_ = std::max(usual_magnitude_, Measure(input).max_abs);
      }
    }
    NANHOUND_RETURN_IF_ERROR(run.Run());
    if (run.failure()) {
      ends_badly_ = true;
      break;
    }
    evidence_.NoteResult(op, run);
    if (op == origin_) bad_at_origin_ = MeasureOutputs(op, run).non_finite();
    ends_badly_ |= EndsBadly(op, run);
    PlaceProbes(op, run);
  }
  if (partly_bad_.op < 0) partly_bad_ = end_;
  return absl::OkStatus();
}

absl::StatusOr<std::optional<CuredRun>> RemedySearch::Try(
    const Candidate& candidate, PrecisionPlan plan) {
  Execution run(loaded_, std::move(plan));
  CuredRun cured;
  int64_t left_at_origin = 0;
  for (int op = 0; op < slice_.ops_size(); ++op) {
    NANHOUND_RETURN_IF_ERROR(run.Prepare());
    if (!ChangeArguments(candidate, op, run)) return std::nullopt;
    NANHOUND_RETURN_IF_ERROR(run.Run());
    if (run.failure()) return std::nullopt;
    if (candidate.change_result && !slice_.ops(op).outputs().empty() &&
        absl::c_any_of(candidate.uses,
                       [&](const Use& use) { return use.op == op; })) {
      candidate.change_result(run.Visible(0));
    }
    // Some of the origin's non-finite elements may be meant, and dealt with
    // later. If the slice ends well anyway, only the origin can show a cure.
    if (op == origin_) {
      left_at_origin = MeasureOutputs(op, run).non_finite();
      const int64_t allowed = ends_badly_ ? bad_at_origin_ - 1 : 0;
      if (left_at_origin > std::max<int64_t>(allowed, 0)) return std::nullopt;
    } else if (op > origin_ && slice_.ops(op).on_chain() &&
               left_at_origin == 0) {
      // A fault that has only moved on may vanish before the end, as an
      // infinite norm does in gradient clipping. -Inf is usually a mask.
      const Stats stats = MeasureOutputs(op, run);
      if (stats.nan + stats.pos_inf > 0) return std::nullopt;
    }
    if (EndsBadly(op, run)) return std::nullopt;
    if (op == partly_bad_.op) {
      cured.partly_bad = run.Widened(partly_bad_.output).clone();
    }
    if (op == end_.op) cured.end = run.Widened(end_.output).clone();
  }
  return cured;
}

double RemedySearch::Growth(const CuredRun& run) const {
  return Measure(run.partly_bad).max_abs / usual_magnitude_;
}

// How far from the reference a result may be. Rounding to fp8 can by itself
// cost more than kTolerance, as the elements that were finite already show.
double RemedySearch::AllowedError() const {
  const auto is_fp8 = [](const pb::Tensor* tensor) {
    return absl::StartsWith(tensor->dtype(), "float8");
  };
  if (!reference_ || !recorded_partly_bad_.defined() ||
      absl::c_none_of(AllTensors(OriginOf(slice_)), is_fp8)) {
    return kTolerance;
  }
  return kTolerance +
         Measure(recorded_partly_bad_, reference_->partly_bad).relative_error;
}

std::optional<Graded> RemedySearch::Judge(const Candidate& candidate,
                                          const CuredRun& run) const {
  std::optional<double> change;
  if (recorded_partly_bad_.defined()) {
    change = Measure(run.partly_bad, recorded_partly_bad_).relative_error;
  }
  const double growth = candidate.changes_mask ? 1 : Growth(run);
  // fp64 also holds a gradient that has exploded, and that is no standard.
  const bool has_standard =
      reference_ && (fp32_cures_ || Growth(*reference_) <= kExcessiveGrowth);
  const double error =
      reference_ ? Measure(run.end, reference_->end).relative_error : INFINITY;
  const bool agrees = error <= AllowedError();
  const bool stays_huge =
      growth > kExcessiveGrowth &&
      Measure(run.end).max_abs >
          kExcessiveGrowth * std::max(usual_magnitude_, 1.0);
  if (!(agrees && fp32_cures_) && stays_huge) return std::nullopt;

  Graded graded = {.grade = Grade::kGood};
  std::string text =
      absl::StrCat(candidate.text, " Tested: it cures the slice");
  if (slice_.chain_cut()) text += ", which ends before the damage";
  if (change) {
    graded.remedy.set_finite_change(*change);
    absl::StrAppend(
        &text, *change == 0
                   ? ", and changes no finite result"
                   : ", and changes the finite results by " + Percent(*change));
  }
  text += ".";
  if (growth > kNotableGrowth && !(agrees && fp32_cures_)) {
    graded.grade =
        growth > kExcessiveGrowth ? Grade::kLastResort : Grade::kSecondBest;
    absl::StrAppend(&text, " But the cured values reach ",
                    Number(growth * usual_magnitude_, 3), ", and the others ",
                    Number(usual_magnitude_, 3), ".");
  }
  if (!agrees && !candidate.corrects_data &&
      !(change.value_or(0) <= kTolerance)) {
    graded.grade = Grade::kLastResort;
  }
  if (has_standard && !agrees) {
    graded.grade = Grade::kLastResort;
    absl::StrAppend(&text, " But the slice's result is ", Percent(error),
                    " off that in ", fp32_cures_ ? "fp32." : "fp64.");
  }
  graded.remedy.set_kind(candidate.kind);
  *graded.remedy.mutable_site() = candidate.site;
  graded.remedy.set_text(text);
  graded.remedy.set_tested(true);
  return graded;
}

std::optional<Graded> RemedySearch::JudgeFp64() const {
  std::optional<Graded> graded =
      Judge({.kind = "precision",
             .site = OriginOf(slice_).site(),
             .text = "Run the whole step in float64, as with `model.double()` "
                     "and float64 data."},
            *reference_);
  if (!graded) return std::nullopt;
  graded->grade = std::max(graded->grade, Grade::kSecondBest);
  if (std::max(Measure(reference_->partly_bad).max_abs,
               Measure(reference_->end).max_abs) > kRunawayMagnitude) {
    graded->grade = Grade::kLastResort;
    *graded->remedy.mutable_text() +=
        " If the values keep growing, it only postpones the fault.";
  }
  return graded;
}

absl::StatusOr<std::optional<Graded>> RemedySearch::BestOf(
    const Variants& variants) {
  std::optional<Graded> best;
  for (const Candidate& candidate : variants) {
    NANHOUND_ASSIGN_OR_RETURN(const std::optional<CuredRun> run,
                              Try(candidate));
    if (!run) continue;
    std::optional<Graded> graded = Judge(candidate, *run);
    if (!graded || (best && best->grade <= graded->grade)) continue;
    best = std::move(graded);
    if (best->grade == Grade::kGood) break;
  }
  return best;
}

absl::StatusOr<std::vector<pb::Remedy>> RemedySearch::Run() {
  NANHOUND_RETURN_IF_ERROR(StudyRecording());
  std::vector<pb::Remedy> remedies;
  if (!ends_badly_ && bad_at_origin_ == 0) return remedies;
  std::vector<Variants> all = ValueCandidates(evidence_);
  const bool came_in = evidence_.finding.kind() == pb::KIND_BAD_INPUT;
  if (!came_in) {
    const std::vector<Variants> guards = DomainCandidates(evidence_);
    all.insert(all.end(), guards.begin(), guards.end());
  }
  std::erase_if(all, [](const Variants& variants) { return variants.empty(); });

  if (fp32_cures_ && !all.empty()) {
    NANHOUND_ASSIGN_OR_RETURN(
        reference_, Try({}, PrecisionPlan::PromotedFrom(0, slice_.ops_size())));
  } else if (!fp32_cures_ && !came_in) {
    NANHOUND_ASSIGN_OR_RETURN(reference_, Try({}, {.what_if = "fp64"}));
  }
  std::vector<Graded> passed;
  for (const Variants& variants : all) {
    NANHOUND_ASSIGN_OR_RETURN(std::optional<Graded> best, BestOf(variants));
    if (best) passed.push_back(*std::move(best));
  }
  if (reference_ && !fp32_cures_) {
    if (auto wider = JudgeFp64()) passed.push_back(*std::move(wider));
  }

  absl::c_stable_sort(passed, [](const Graded& a, const Graded& b) {
    return a.grade < b.grade;
  });
  for (Graded& graded : passed) {
    const bool has_better = fp32_cures_ || passed[0].grade < Grade::kLastResort;
    if (graded.grade == Grade::kLastResort && has_better) break;
    graded.remedy.set_last_resort(graded.grade == Grade::kLastResort);
    remedies.push_back(std::move(graded.remedy));
    if (remedies.size() == kMaxRemedies) break;
  }
  return remedies;
}

}  // namespace

absl::StatusOr<std::vector<pb::Remedy>> SearchForRemedies(
    const pb::Finding& finding, LoadedSlice& slice, bool fp32_cures) {
  return RemedySearch(finding, slice, fp32_cures).Run();
}

}  // namespace nanhound::replay
