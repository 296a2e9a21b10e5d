#include "replay/cause.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/base/status_macros.h"
#include "proto/base/text.h"
#include "proto/dtype.h"
#include "proto/print/phrases.h"
#include "proto/slice.h"
#include "replay/delta_debug.h"
#include "replay/remedies.h"

namespace nanhound::replay {
namespace {

bool IsClean(const pb::Census& census) {
  return (census.nan() | census.pos_inf() | census.neg_inf()) == 0;
}

// Another device may turn the same overflow into NaN rather than Inf. And the
// recorded counts cover the whole batch, even where the slice holds only a
// part.
bool Agrees(const pb::Census& recorded, const Stats& replayed, bool loosely) {
  if (loosely) return IsClean(recorded) == (replayed.non_finite() == 0);
  return (recorded.nan() > 0) == (replayed.nan > 0) &&
         (recorded.pos_inf() > 0) == (replayed.pos_inf > 0) &&
         (recorded.neg_inf() > 0) == (replayed.neg_inf > 0);
}

std::string FindMismatch(const pb::Slice& slice, const Diagnosis& diagnosis) {
  if (!diagnosis.origin.mismatch.empty()) return diagnosis.origin.mismatch;
  const RunResult& run = diagnosis.runs[kRecordedRun];
  if (run.failure && slice.ops(run.failure->op).error().empty()) {
    return absl::StrCat(
        OpAtLine(slice.ops(run.failure->op).site()),
        " raises, though it did not in the recording: ", run.failure->message);
  }
  for (int i = 0; i < static_cast<int>(run.ops.size()); ++i) {
    const pb::Op& op = slice.ops(i);
    if (!op.error().empty()) {
      return absl::StrCat(OpAtLine(op.site()), " does not raise");
    }
    const bool was_bad =
        absl::c_any_of(op.outputs(), [](const pb::Output& output) {
          return !IsClean(output.tensor().census());
        });
    if (i == OriginIndex(slice) && was_bad && run.ops[i].non_finite() == 0) {
      return "the origin's result is finite";
    }
  }
  for (int i = 0; i < slice.sinks_size(); ++i) {
    const pb::Tensor& sink = TensorAt(slice, slice.sinks(i));
    if (sink.has_census() &&
        !Agrees(sink.census(), run.sinks[i],
                diagnosis.device_differs || slice.batch_cut())) {
      return "the slice ends with other non-finite values than recorded";
    }
  }
  return "";
}

bool FaultIsGoneInFp32(const pb::Slice& slice,
                       const std::vector<RunResult>& runs) {
  const RunResult& reference = runs[kReferenceRun];
  if (reference.failure) return false;
  // If the chain was cut short, its last tensor may hold a mask's harmless
  // -Inf.
  const auto is_bad = [&](const Stats& sink) {
    return sink.nan + sink.pos_inf + (slice.chain_cut() ? 0 : sink.neg_inf) > 0;
  };
  if (absl::c_any_of(reference.sinks, is_bad)) return false;
  const RunResult& recorded = runs[kRecordedRun];
  const bool end_shows_fault =
      recorded.failure || absl::c_any_of(recorded.sinks, is_bad);
  return end_shows_fault || OriginImproves(slice, runs);
}

// Whether fp32 gives the op a result that its recorded dtype cannot hold.
bool Overflows(const std::vector<RunResult>& runs, size_t op) {
  if (op >= runs[kRecordedRun].ops.size()) return false;
  const Dtype* dtype = FindDtype(runs[kRecordedRun].ops[op].dtype);
  return dtype != nullptr && dtype->largest > 0 &&
         runs[kReferenceRun].ops[op].max_abs > dtype->largest;
}

void ExplainCure(const pb::Finding& finding, int divergence,
                 Diagnosis* diagnosis) {
  const pb::Slice& slice = finding.slice();
  const std::vector<RunResult>& runs = diagnosis->runs;
  const std::string origin = OpAtLine(OriginOf(slice).site());
  const int culprit =
      Overflows(runs, divergence) ? divergence : OriginIndex(slice);
  // An error that fp32 ends is one of mixed dtypes only if the op's own dtypes
  // are to blame. It may also come from an index made of a rounded float.
  if (!OriginOf(slice).error().empty() &&
      (divergence == OriginIndex(slice) ||
       !finding.failure().dtypes().empty())) {
    diagnosis->verdict = Verdict::kMixedDtypes;
    diagnosis->reason = absl::StrCat(
        origin, " raises on the dtypes that it was given, and runs in fp32.");
  } else if (Overflows(runs, culprit) &&
             (culprit == divergence || finding.kind() == pb::KIND_OVERFLOW)) {
    const std::string& dtype = runs[kRecordedRun].ops[culprit].dtype;
    diagnosis->verdict = Verdict::kOverflow;
    diagnosis->reason =
        absl::StrFormat("In fp32 %s reaches %.6g, and %s ends at %.6g.",
                        OpAtLine(slice.ops(culprit).site()),
                        runs[kReferenceRun].ops[culprit].max_abs, dtype,
                        FindDtype(dtype)->largest);
  } else if (finding.kind() == pb::KIND_OVERFLOW) {
    diagnosis->verdict = Verdict::kOverflow;
    diagnosis->reason =
        absl::StrCat(origin, " overflows, and is finite in fp32.");
  } else {
    diagnosis->verdict = Verdict::kRounding;
    diagnosis->reason = absl::StrCat(
        OpAtLine(slice.ops(divergence).site()), " loses precision that ",
        divergence == OriginIndex(slice) ? "it" : origin, " needs.");
  }

  if (!runs[kReferenceRun].sinks_fit && slice.chain_cut()) {
    absl::StrAppend(&diagnosis->reason,
                    " The slice is too short to tell whether fp32 cures it: it "
                    "ends at a value that only fp32 can hold.");
    return;
  }
  diagnosis->fp32_cures = true;
  absl::StrAppend(&diagnosis->reason,
                  runs[kReferenceRun].sinks_fit
                      ? " fp32 cures it."
                      : " The damaged tensor itself has to be float32.");
}

// Why a fault that fp32 did not remove from the slice may yet be one of
// precision; empty if it is not.
std::string DoubtAbout(const pb::Slice& slice,
                       const std::vector<RunResult>& runs) {
  if (!TouchesLowPrecision(slice)) return "";
  for (const int op : runs[kReferenceRun].without_fp32_kernel) {
    if (op == OriginIndex(slice) ||
        (slice.ops(op).on_chain() && OriginImproves(slice, runs))) {
      return absl::StrCat(OpAtLine(slice.ops(op).site()),
                          " has no fp32 kernel");
    }
  }
  if (slice.inputs_lost()) return "some of its inputs were lost";
  if (slice.ancestors_cut()) return "some ops that fed the origin are missing";
  return "";
}

void ExplainFailure(const pb::Finding& finding, Diagnosis* diagnosis) {
  const pb::Slice& slice = finding.slice();
  const std::string origin = OpAtLine(OriginOf(slice).site());
  const std::optional<OpFailure>& failure =
      diagnosis->runs[kReferenceRun].failure;
  const bool origin_raises = failure && failure->op == OriginIndex(slice);
  const std::string doubt = DoubtAbout(slice, diagnosis->runs);
  const auto conclude = [&](Verdict verdict, std::string reason) {
    diagnosis->verdict = verdict;
    diagnosis->reason = std::move(reason);
    diagnosis->fp32_cures = false;
  };
  if (finding.kind() == pb::KIND_BAD_INPUT) {
    conclude(Verdict::kData,
             absl::StrCat("The value was already non-finite when ", origin,
                          " read it, so no precision helps."));
  } else if (origin_raises && failure->bad_index) {
    conclude(Verdict::kData, absl::StrCat("In ", origin, ", ", failure->message,
                                          ", so no precision helps."));
  } else if (!diagnosis->reproduced()) {
    diagnosis->reason = absl::StrCat(
        "The replay differs from the recording: ", diagnosis->mismatch, ".");
  } else if (finding.kind() == pb::KIND_FP16_RANGE) {
    conclude(Verdict::kOverflow,
             absl::StrCat(origin,
                          " is finite as it is, but "
                          "its result would overflow float16."));
  } else if (!doubt.empty()) {
    diagnosis->reason =
        absl::StrCat("fp32 does not cure the slice, but ", doubt,
                     ", so precision may still be the cause.");
  } else if (finding.kind() == pb::KIND_OVERFLOW) {
    conclude(Verdict::kOverflow,
             OriginImproves(slice, diagnosis->runs)
                 ? absl::StrCat(
                       origin, " is finite in fp32, but a later op then fails.")
                 : absl::StrCat(origin, " overflows in fp32 as well."));
  } else if (origin_raises) {
    conclude(Verdict::kEveryPrecision,
             absl::StrCat(origin, " raises in fp32 too: ", failure->message));
  } else {
    conclude(
        Verdict::kEveryPrecision,
        absl::StrCat(
            "The fault of ", origin,
            " is still there with the whole "
            "slice in fp32, so precision is not the cause",
            TouchesLowPrecision(slice)
                ? ", unless a value had been rounded before the slice began."
                : "."));
  }
}

std::vector<std::string> NotesOn(const pb::Slice& slice,
                                 const std::vector<RunResult>& runs) {
  std::set<std::string> ops;
  for (const int op : runs[kReferenceRun].without_fp32_kernel) {
    ops.insert(Printable(slice.ops(op).site().op()));
  }
  std::vector<std::string> notes;
  notes.reserve(ops.size() + runs.size());
  for (const std::string& op : ops) {
    notes.push_back(absl::StrCat(op, " has no fp32 kernel, and ran as it is."));
  }
  std::set<std::string> errors;
  for (const RunResult& run : runs) {
    if (!run.failure || !errors.insert(run.failure->message).second) continue;
    notes.push_back(absl::StrCat("The ", run.name, " run ends at op ",
                                 run.failure->op, ": ", run.failure->message));
  }
  return notes;
}

std::vector<std::string> WithDefaults(const pb::Slice& slice,
                                      std::vector<std::string> asked) {
  if (!TouchesLowPrecision(slice)) {
    asked.insert(asked.begin(), "fp16");
  }
  std::vector<std::string> what_ifs;
  for (std::string& name : asked) {
    if (!absl::c_linear_search(what_ifs, name))
      what_ifs.push_back(std::move(name));
  }
  return what_ifs;
}

}  // namespace

absl::StatusOr<Diagnosis> Diagnose(Replayer& replayer,
                                   std::vector<std::string> what_ifs) {
  const pb::Finding& finding = replayer.finding();
  const pb::Slice& slice = finding.slice();
  what_ifs = WithDefaults(slice, std::move(what_ifs));
  Diagnosis diagnosis = {.device = replayer.device(),
                         .device_differs = replayer.device_differs()};
  NANHOUND_ASSIGN_OR_RETURN(diagnosis.origin,
                            replayer.CheckOriginAlone(what_ifs));
  NANHOUND_ASSIGN_OR_RETURN(diagnosis.runs, replayer.Compare(what_ifs));
  diagnosis.mismatch = FindMismatch(slice, diagnosis);
  diagnosis.notes = NotesOn(slice, diagnosis.runs);

  if (!diagnosis.reproduced() || finding.kind() == pb::KIND_BAD_INPUT ||
      !FaultIsGoneInFp32(slice, diagnosis.runs)) {
    ExplainFailure(finding, &diagnosis);
    if (diagnosis.fp32_cures == false) diagnosis.bf16_suffices = false;
    AddRemedies(replayer, &diagnosis);
    return diagnosis;
  }
  NANHOUND_ASSIGN_OR_RETURN(const int first, replayer.FirstSuspect());
  const auto cures_after = [&](int skipped) -> absl::StatusOr<bool> {
    NANHOUND_ASSIGN_OR_RETURN(const Trial trial,
                              replayer.Try(PrecisionPlan::PromotedFrom(
                                  first + skipped, slice.ops_size())));
    return trial.cures;
  };
  NANHOUND_ASSIGN_OR_RETURN(
      const int skipped,
      LatestPassing(OriginIndex(slice) - first, cures_after));
  const int divergence = first + skipped;
  diagnosis.divergence = divergence;
  ExplainCure(finding, divergence, &diagnosis);
  NANHOUND_ASSIGN_OR_RETURN(const Trial bf16,
                            replayer.Try({.what_if = "bf16"}));
  diagnosis.bf16_suffices = bf16.cures;
  AddRemedies(replayer, &diagnosis);
  return diagnosis;
}

}  // namespace nanhound::replay
