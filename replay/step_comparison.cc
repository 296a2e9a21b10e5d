#include "replay/step_comparison.h"

#include <algorithm>
#include <cmath>
#include <iostream>
#include <map>
#include <numeric>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "proto/base/status_macros.h"
#include "proto/dtype.h"
#include "proto/io/fix.h"
#include "proto/names.h"
#include "proto/slice.h"
#include "replay/delta_debug.h"
#include "replay/error_cause.h"
#include "replay/kernel_check.h"
#include "replay/plain_fix.h"
#include "replay/step_runs.h"

namespace nanhound::replay {
namespace {

constexpr const char* kMeasureNames[] = {"gradients", "outputs", "lost updates",
                                         "updates", "loss"};
// An error counts if it is over kTolerance, and over this many times the noise.
constexpr double kNoiseFactor = 3;
constexpr size_t kMostSuspects = 3;
constexpr int kMostRunsToLocate = 24;
constexpr double kLeastShareOfSuspect = 0.1;
constexpr absl::Duration kBetweenProgressLines = absl::Seconds(10);

// The ops of each site that touches low precision, in the order of its first. A
// line that runs in every layer is one site.
std::vector<std::vector<int>> LowSites(const pb::Slice& slice) {
  std::vector<std::vector<int>> sites;
  std::map<std::string, size_t> numbers;
  for (int i = 0; i < slice.ops_size(); ++i) {
    if (!TouchesLowPrecision(slice.ops(i))) continue;
    const auto [entry, added] =
        numbers.try_emplace(LineKey(slice.ops(i).site()), sites.size());
    if (added) sites.emplace_back();
    sites[entry->second].push_back(i);
  }
  return sites;
}

// The low dtype that most ops write; empty if none does.
std::string CommonestLowDtype(const pb::Slice& slice) {
  std::map<std::string, int> counts = {{"", 0}};
  for (const pb::Op& op : slice.ops()) {
    for (const pb::Output& output : op.outputs()) {
      if (IsLowDtype(output.tensor().dtype()))
        ++counts[output.tensor().dtype()];
    }
  }
  return absl::c_max_element(
             counts,
             [](const auto& a, const auto& b) { return a.second < b.second; })
      ->first;
}

class Comparer {
 public:
  explicit Comparer(LoadedSlice& loaded)
      : loaded_(loaded), runs_(loaded), sites_(LowSites(loaded.slice())) {}

  absl::StatusOr<pb::Comparison> Compare(Depth depth) && {
    result_.set_device(loaded_.device().str());
    result_.set_dtype(CommonestLowDtype(loaded_.slice()));
    AddNotes();
    NANHOUND_ASSIGN_OR_RETURN(const StepErrors errors, runs_.Recorded());
    Progress();
    NANHOUND_ASSIGN_OR_RETURN(noise_,
                              runs_.Perturbed(RoundingOf(result_.dtype())));
    if (absl::c_count(errors, std::nullopt) == kMeasureCount) {
      return absl::FailedPreconditionError(
          "the step has no loss, gradient, update or module's output to "
          "compare");
    }
    for (int measure = 0; measure < kMeasureCount; ++measure) {
      if (const std::optional<double> error = errors[measure]) {
        pb::Comparison::Measure& out = *result_.add_measures();
        out.set_name(kMeasureNames[measure]);
        out.set_error(*error);
        out.set_noise(noise_[measure].value_or(0));
        out.set_agrees(IsWithinNoise(errors, measure));
      }
    }
    for (pb::Comparison::LostUpdate& update : runs_.LostUpdates())
      result_.mutable_lost_updates()->Add(std::move(update));
    if (const int64_t bytes = loaded_.shelf().most_moved_bytes()) {
      result_.add_notes(
          absl::StrCat("The step does not fit the device in fp32. Its whole "
                       "batch was compared in pieces, "
                       "with up to ",
                       (bytes >> 20) + 1, " MiB waiting on the host."));
    }
    for (pb::Comparison::OpError& error : runs_.profile().Errors())
      result_.mutable_along()->Add(std::move(error));
    const std::optional<int> measure = FirstToDisagree(errors);
    result_.set_agrees(!measure);
    if (kNoiseFactor * noise_[kGradients].value_or(0) >= 1) {
      result_.set_too_sensitive(true);
      result_.add_notes(
          "The step is so sensitive to rounding that even gradients of 0 would "
          "pass. A larger batch or a later step may tell more.");
    }
    if (depth != Depth::kVerdict) NANHOUND_RETURN_IF_ERROR(AddKernels());
    if (!measure) return std::move(result_);

    measure_ = *measure;
    result_.set_decided_by(kMeasureNames[measure_]);
    if (depth == Depth::kVerdict) return std::move(result_);
    NANHOUND_ASSIGN_OR_RETURN(const int first,
                              Locate(errors[measure_].value_or(0)));
    NANHOUND_RETURN_IF_ERROR(Confirm(first, depth == Depth::kSmallestFix));
    return std::move(result_);
  }

 private:
  bool IsWithinNoise(const StepErrors& errors, int measure) const {
    return errors[measure].value_or(0) <=
           std::max(kTolerance, kNoiseFactor * noise_[measure].value_or(0));
  }

  std::optional<int> FirstToDisagree(const StepErrors& errors) const {
    for (int measure = 0; measure < kMeasureCount; ++measure) {
      // They matter only through the gradients, if there are any.
      if (errors[kGradients] && (measure == kLoss || measure == kOutputs))
        continue;
      if (!IsWithinNoise(errors, measure)) return measure;
    }
    return std::nullopt;
  }

  // A wrong kernel that the fp32 run shares decides, if nothing else does.
  absl::Status AddKernels() {
    Progress();
    NANHOUND_ASSIGN_OR_RETURN(const KernelCheck check,
                              CheckKernels(loaded_, runs_));
    if (!check.unchecked.empty()) {
      result_.add_notes(absl::StrCat("Not checked against a wider dtype: ",
                                     absl::StrJoin(check.unchecked, ", "),
                                     "."));
    }
    for (const pb::Comparison::Kernel& kernel : check.inexact) {
      *result_.add_kernels() = kernel;
      if (!kernel.in_reference() || kernel.error() <= kTolerance ||
          !result_.agrees())
        continue;
      result_.set_agrees(false);
      result_.set_decided_by("kernel's results");
      pb::Comparison::Measure& measure = *result_.add_measures();
      measure.set_name(result_.decided_by());
      measure.set_error(kernel.error());
      measure.set_noise(kernel.noise());
      pb::Comparison::Suspect& suspect = *result_.add_sites();
      *suspect.mutable_site() = kernel.site();
      suspect.set_cause("kernel");
      suspect.set_dtype(kernel.dtype());
      suspect.set_own_error(kernel.error());
    }
    return absl::OkStatus();
  }

  void Progress() {
    ++runs_done_;
    if (absl::Now() < last_progress_ + kBetweenProgressLines) return;
    last_progress_ = absl::Now();
    std::cerr << "nanhound: comparing, with " << runs_done_ + 1
              << " runs of the step done\n";
  }

  void AddNotes() {
    *result_.mutable_notes() = loaded_.slice().cuts();
    std::set<std::string> bound;
    bool compiled = false;
    for (int i = 0; i < loaded_.slice().ops_size(); ++i) {
      compiled |= !loaded_.slice().ops(i).site().compiled_op().empty();
      if (!loaded_.info(i).can_change_dtype())
        bound.insert(loaded_.info(i).name());
    }
    if (!bound.empty()) {
      result_.add_notes(
          absl::StrCat("Not checked, for want of an fp32 kernel: ",
                       absl::StrJoin(bound, ", "), "."));
    }
    if (compiled) {
      result_.add_notes(
          "Compiled graphs ran op by op, which rounds results that their fused "
          "kernels keep in fp32. The kernels were checked against that.");
    }
    if (sites_.empty())
      result_.add_notes("No op of the step uses fp16, bf16 or fp8.");
  }

  PrecisionPlan PlanFor(const std::vector<int>& wide_sites) const {
    PrecisionPlan plan;
    plan.promoted.resize(loaded_.slice().ops_size());
    for (const int site : wide_sites) {
      for (const int op : sites_[site]) plan.promoted[op] = true;
    }
    return plan;
  }

  static std::vector<int> Range(int begin, int end) {
    std::vector<int> numbers(end - begin);
    std::iota(numbers.begin(), numbers.end(), begin);
    return numbers;
  }

  int site_count() const { return static_cast<int>(sites_.size()); }
  PrecisionPlan WideFrom(int site) const {
    return PlanFor(Range(site, site_count()));
  }

  absl::StatusOr<StepErrors> Try(const PrecisionPlan& plan) {
    Progress();
    return runs_.With(plan);
  }

  // The error that a site adds is how much the step's error grows when it joins
  // the sites before it in low precision. Only the ranges of sites that add
  // much are split further. Returns the earliest suspect.
  absl::StatusOr<int> Locate(double whole_error) {
    std::map<int, double> errors = {
        {0, 0}, {site_count(), whole_error}};  // By the first site in fp32.
    std::vector<std::pair<double, int>> suspects;
    for (int runs = 0;; ++runs) {
      std::vector<std::pair<double, int>>
          ranges;  // What each adds, and its first site.
      for (auto it = errors.begin(); std::next(it) != errors.end(); ++it) {
        const double added = std::next(it)->second - it->second;
        if (added >= kLeastShareOfSuspect * whole_error)
          ranges.emplace_back(added, it->first);
      }
      absl::c_sort(ranges, std::greater<>());
      const auto is_one_site = [&](const auto& range) {
        return errors.contains(range.second + 1);
      };
      const auto widest = absl::c_find_if_not(ranges, is_one_site);
      if (widest == ranges.end() ||
          std::cmp_greater_equal(widest - ranges.begin(), kMostSuspects) ||
          runs == kMostRunsToLocate) {
        absl::c_copy_if(ranges, std::back_inserter(suspects), is_one_site);
        break;
      }
      const int middle =
          (widest->second + errors.upper_bound(widest->second)->first) / 2;
      NANHOUND_ASSIGN_OR_RETURN(const StepErrors tried, Try(WideFrom(middle)));
      errors[middle] = tried[measure_].value_or(0);
    }
    suspects.resize(std::min(suspects.size(), kMostSuspects));
    if (suspects.empty())
      result_.add_notes(
          "No one site adds a tenth of the error: it is spread over many.");
    int first = suspects.empty() ? 0 : site_count();
    for (const auto& [added, site] : suspects) {
      first = std::min(first, site);
      Progress();
      NANHOUND_ASSIGN_OR_RETURN(
          *result_.add_sites(),
          ExplainSite(loaded_, runs_, sites_[site], WideFrom(site + 1),
                      WideFrom(site)));
      result_.mutable_sites()->rbegin()->set_added_error(added);
    }
    return first;
  }

  // An op in fp32 is of no use if the next one rounds its result, so this takes
  // ever more of the sites that follow, and then of those before.
  absl::Status Confirm(int first, bool smallest_fix) {
    const auto passes =
        [&](const std::vector<int>& sites) -> absl::StatusOr<bool> {
      NANHOUND_ASSIGN_OR_RETURN(const StepErrors errors, Try(PlanFor(sites)));
      const bool agrees = IsWithinNoise(errors, measure_);
      if (agrees || !result_.fix_agrees())
        result_.set_error_with_fix(errors[measure_].value_or(0));
      result_.set_fix_agrees(result_.fix_agrees() || agrees);
      return agrees;
    };
    std::vector<int> sites;
    for (int count = 1;
         !result_.fix_agrees() && std::cmp_less(sites.size(), site_count());
         count *= 2) {
      const int end = std::min(first + count, site_count());
      sites = Range(std::max(end - count, 0), end);
      NANHOUND_RETURN_IF_ERROR(passes(sites).status());
    }
    if (smallest_fix && result_.fix_agrees()) {
      NANHOUND_ASSIGN_OR_RETURN(sites, Minimize(sites, passes));
    }
    pb::Fix& fix = *result_.mutable_fix();
    std::set<std::string> keys;
    for (const int site : sites) {
      for (const int op : sites_[site]) {
        const pb::Site& place = loaded_.slice().ops(op).site();
        if (keys.insert(FixKey(place)).second)
          *fix.add_fp32_sites() = FixSite(place);
      }
    }
    if (smallest_fix) PlanPlainFix(loaded_.slice(), 0, fix);
    return absl::OkStatus();
  }

  LoadedSlice& loaded_;
  StepRuns runs_;
  const std::vector<std::vector<int>> sites_;
  StepErrors noise_;
  int measure_ = kGradients;
  int runs_done_ = 0;
  absl::Time last_progress_ = absl::Now();
  pb::Comparison result_;
};

}  // namespace

absl::StatusOr<pb::Comparison> CompareWithFp32(LoadedSlice& loaded,
                                               Depth depth) {
  return Comparer(loaded).Compare(depth);
}

}  // namespace nanhound::replay
