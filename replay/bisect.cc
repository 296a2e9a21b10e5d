#include "replay/bisect.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <map>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "proto/base/status_macros.h"
#include "proto/io/fix.h"
#include "proto/print/fix_advice.h"
#include "proto/slice.h"
#include "replay/cause.h"
#include "replay/delta_debug.h"
#include "replay/plain_fix.h"

namespace nanhound::replay {
namespace {

// Up to this error, the origin's inputs are as good as fp32's.
constexpr double kAccurate = 0.02;
// Accuracy is worth this many more sites than the bare cure needs.
constexpr size_t kSpareSites = 3;

// Sites are named by the index of their first op.
using Sites = std::vector<int>;

class SiteSearch {
 public:
  SiteSearch(Replayer& replayer, const pb::Fix& base)
      : replayer_(replayer), slice_(replayer.slice()) {
    absl::flat_hash_map<std::string, int> sites;
    for (const pb::Site& site : base.fp32_sites())
      sites[FixKey(site)] = kInBase;
    for (int op = 0; op < slice_.ops_size(); ++op) {
      const int site =
          sites.try_emplace(FixKey(slice_.ops(op).site()), op).first->second;
      site_of_.push_back(site);
    }
  }

  absl::StatusOr<Sites> Find(int divergence, bool margin);
  bool widened_for_accuracy() const { return widened_for_accuracy_; }

 private:
  static constexpr int kInBase = -1;

  Sites Between(int first, int last, bool whole_tail) const;
  absl::StatusOr<Sites> Guess(int divergence);
  absl::StatusOr<Trial> Try(Sites sites);
  absl::StatusOr<Sites> MinimizeWithin(const Sites& sites, double input_error);

  Replayer& replayer_;
  const pb::Slice& slice_;
  std::vector<int> site_of_;  // By op.
  std::map<Sites, Trial> trials_;
  bool widened_for_accuracy_ = false;
};

// The sites of ops `first` to `last`, the furthest from the origin first. Past
// the origin it takes only the chain, unless `whole_tail`.
Sites SiteSearch::Between(int first, int last, bool whole_tail) const {
  const int origin = OriginIndex(slice_);
  std::vector<int> ops;
  for (int op = first; op <= std::min(last, slice_.ops_size() - 1); ++op) {
    if (site_of_[op] != kInBase && TouchesLowPrecision(slice_.ops(op)) &&
        (op <= origin || whole_tail || slice_.ops(op).on_chain())) {
      ops.push_back(op);
    }
  }
  absl::c_stable_sort(ops, [&](int a, int b) {
    return std::abs(a - origin) < std::abs(b - origin);
  });
  Sites sites;
  absl::flat_hash_set<int> seen;
  for (const int op : ops) {
    if (seen.insert(site_of_[op]).second) sites.push_back(site_of_[op]);
  }
  absl::c_reverse(sites);
  return sites;
}

// A set that cures: from the divergence, as little of the chain as will do.
absl::StatusOr<Sites> SiteSearch::Guess(int divergence) {
  const int ops = slice_.ops_size();
  const int origin = OriginIndex(slice_);
  std::vector<Sites> guesses;
  for (int reach = 4; reach / 4 <= ops - origin; reach *= 4) {
    guesses.push_back(
        Between(divergence, origin + reach, /*whole_tail=*/false));
  }
  guesses.push_back(Between(divergence, ops, /*whole_tail=*/true));
  for (const Sites& guess : guesses) {
    NANHOUND_ASSIGN_OR_RETURN(const Trial trial, Try(guess));
    if (trial.cures) return guess;
  }
  NANHOUND_ASSIGN_OR_RETURN(const int first, replayer_.FirstSuspect());
  return Between(first, ops, /*whole_tail=*/true);
}

absl::StatusOr<Trial> SiteSearch::Try(Sites sites) {
  absl::c_sort(sites);
  if (const auto known = trials_.find(sites); known != trials_.end()) {
    return known->second;
  }
  PrecisionPlan plan;
  for (const int site : site_of_) {
    plan.promoted.push_back(site == kInBase ||
                            absl::c_binary_search(sites, site));
  }
  NANHOUND_ASSIGN_OR_RETURN(const Trial trial, replayer_.Try(plan));
  return trials_[sites] = trial;
}

absl::StatusOr<Sites> SiteSearch::MinimizeWithin(const Sites& sites,
                                                 double input_error) {
  return Minimize(sites, [&](const Sites& subset) -> absl::StatusOr<bool> {
    NANHOUND_ASSIGN_OR_RETURN(const Trial trial, Try(subset));
    return trial.cures && trial.input_error <= input_error;
  });
}

absl::StatusOr<Sites> SiteSearch::Find(int divergence, bool margin) {
  NANHOUND_ASSIGN_OR_RETURN(const Sites guess, Guess(divergence));
  NANHOUND_ASSIGN_OR_RETURN(const Trial generous, Try(guess));
  if (!generous.cures) {
    return absl::AbortedError(
        "the slice gives different results from one fp32 run to the next");
  }
  // A set that barely passes here is likely to fail a few steps later.
  NANHOUND_ASSIGN_OR_RETURN(
      const Sites accurate,
      MinimizeWithin(guess, std::max(kAccurate, 2 * generous.input_error)));
  NANHOUND_ASSIGN_OR_RETURN(const Sites bare,
                            MinimizeWithin(accurate, INFINITY));
  if (!margin || accurate.size() > bare.size() + kSpareSites) return bare;
  widened_for_accuracy_ = accurate.size() > bare.size();
  return accurate;
}

// `from`, or without it the sites that the recording promoted.
pb::Fix BaseFix(const pb::Slice& slice, const pb::Fix& from) {
  pb::Fix base = from;
  base.set_version(kFixVersion);
  if (!from.fp32_sites().empty()) return base;
  absl::flat_hash_set<std::string> keys;
  for (const pb::Op& op : slice.ops()) {
    if (op.promoted() && keys.insert(FixKey(op.site())).second) {
      *base.add_fp32_sites() = FixSite(op.site());
    }
  }
  return base;
}

void AddAdvice(const pb::Finding& finding, pb::Bisection& result) {
  for (const std::string& sentence : PlainAdvice(result.fix().plain())) {
    result.add_advice(sentence);
  }
  if (finding.kind() == pb::KIND_OVERFLOW &&
      finding.site().phase() == pb::BACKWARD && !finding.autocast()) {
    result.add_advice(
        "The overflow is in a gradient, which has its parameter's dtype. So "
        "keep these ops' parameters in float32 too, or scale the loss down.");
  }
  if (result.bf16_suffices()) {
    result.add_advice(
        "Alternatively, use bfloat16, which also cures the slice.");
  }
}

}  // namespace

absl::StatusOr<pb::Bisection> Bisect(Replayer& replayer, const pb::Fix& from,
                                     bool margin) {
  if (from.everything()) {
    return absl::InvalidArgumentError(
        "the given fix already runs every op in fp32");
  }
  NANHOUND_ASSIGN_OR_RETURN(const Diagnosis diagnosis, Diagnose(replayer, {}));
  const pb::Slice& slice = replayer.slice();
  pb::Bisection result;
  if (diagnosis.fp32_cures) result.set_fp32_cures(*diagnosis.fp32_cures);
  if (diagnosis.bf16_suffices)
    result.set_bf16_suffices(*diagnosis.bf16_suffices);
  result.set_reason(diagnosis.reason);
  result.mutable_remedies()->Assign(diagnosis.remedies.begin(),
                                    diagnosis.remedies.end());
  pb::Fix& fix = *result.mutable_fix() = BaseFix(slice, from);
  if (!diagnosis.divergence) return result;

  SiteSearch search(replayer, fix);
  NANHOUND_ASSIGN_OR_RETURN(Sites sites,
                            search.Find(*diagnosis.divergence, margin));
  absl::c_sort(sites);
  const int planned = fix.has_plain() ? fix.fp32_sites_size() : 0;
  for (const int site : sites) {
    *fix.add_fp32_sites() = FixSite(slice.ops(site).site());
  }
  PlanPlainFix(slice, planned, fix);
  AddAdvice(replayer.finding(), result);
  result.set_verified(diagnosis.runs[kReferenceRun].sinks_fit);
  if (result.verified() && !sites.empty()) {
    absl::StrAppend(result.mutable_reason(),
                    " Without any one of the sites found, the fault comes back",
                    search.widened_for_accuracy()
                        ? " or the origin's inputs are far from those of fp32."
                        : ".");
  }
  return result;
}

}  // namespace nanhound::replay
