#include "replay/error_cause.h"

#include <algorithm>
#include <optional>
#include <set>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "proto/base/status_macros.h"
#include "proto/dtype.h"
#include "proto/slice.h"
#include "replay/measure.h"

namespace nanhound::replay {
namespace {

// An error this many times another is of another order.
constexpr double kMuchMore = 8;
constexpr double kLeastFlushedShare = 0.1;

struct Symptoms {
  Meter own;  // The site's results.
  int64_t elements = 0;
  bool loses_update = false;
  bool accumulates = false;
  std::optional<int> magnifier;
};

const char* CauseOf(const Symptoms& symptoms,
                    const pb::Comparison::Suspect& suspect,
                    const LoadedSlice& loaded) {
  const Stats& own = symptoms.own.stats();
  const Dtype* dtype = FindDtype(suspect.dtype());
  if (symptoms.loses_update) return "lost update";
  if (static_cast<double>(own.flushed_to_zero) >
      kLeastFlushedShare * static_cast<double>(symptoms.elements))
    return "underflow";
  if (own.relative_error > kMuchMore * RoundingOf(suspect.dtype()) ||
      own.non_finite() > 0) {
    if (dtype != nullptr &&
        (own.max_abs >= dtype->largest || own.non_finite() > 0))
      return "saturation";
    return symptoms.accumulates ? "long sum" : "kernel";
  }
  const absl::string_view magnifier =
      symptoms.magnifier ? loaded.info(*symptoms.magnifier).stem() : "";
  return magnifier == "sub" || magnifier == "rsub" || magnifier == "add"
             ? "cancellation"
             : "rounding";
}

}  // namespace

double RoundingOf(absl::string_view dtype) {
  if (absl::StartsWith(dtype, "float8_"))
    return absl::StrContains(dtype, "e4m3") ? 0x1p-4 : 0x1p-3;
  if (dtype == "bfloat16") return 0x1p-8;
  return dtype == "float16" ? 0x1p-11 : 0x1p-24;
}

absl::StatusOr<pb::Comparison::Suspect> ExplainSite(LoadedSlice& loaded,
                                                    StepRuns& runs,
                                                    const std::vector<int>& ops,
                                                    const PrecisionPlan& low,
                                                    const PrecisionPlan& wide) {
  const pb::Slice& slice = loaded.slice();
  Execution with(loaded, low);
  Execution without(loaded, wide);
  pb::Comparison::Suspect suspect;
  Symptoms symptoms;
  std::set<uint32_t> targets;
  for (int index = 0;
       index < slice.ops_size() && (index <= ops.back() || !symptoms.magnifier);
       ++index) {
    NANHOUND_RETURN_IF_ERROR(runs.Step(with, index));
    NANHOUND_RETURN_IF_ERROR(runs.Step(without, index));
    const bool is_own = absl::c_binary_search(ops, index);
    if (index < ops.front() || (!is_own && symptoms.magnifier)) continue;
    const pb::Op& op = slice.ops(index);
    Meter meter;
    for (int i = 0; i < op.outputs_size(); ++i) {
      const at::Tensor value = with.Widened(i);
      if (!IsFloatOrComplex(value)) continue;
      (is_own ? symptoms.own : meter).Add(value, without.Widened(i));
      if (!is_own) continue;
      const pb::Tensor& output = op.outputs(i).tensor();
      if (!IsLowDtype(suspect.dtype())) suspect.set_dtype(output.dtype());
      symptoms.elements += value.numel();
      symptoms.loses_update |= runs.LosesUpdate(output.storage());
      symptoms.accumulates |=
          op.outputs(i).in_place() && !targets.insert(output.storage()).second;
    }
    const double own_error = std::max(symptoms.own.stats().relative_error,
                                      RoundingOf(suspect.dtype()));
    if (meter.stats().relative_error > kMuchMore * own_error)
      symptoms.magnifier = index;
  }
  *suspect.mutable_site() = slice.ops(ops.front()).site();
  suspect.set_calls(ops.size());
  suspect.set_own_error(symptoms.own.stats().relative_error);
  suspect.set_cause(CauseOf(symptoms, suspect, loaded));
  if (symptoms.magnifier &&
      (suspect.cause() == "rounding" || suspect.cause() == "cancellation")) {
    *suspect.mutable_magnified_by() = slice.ops(*symptoms.magnifier).site();
  }
  return suspect;
}

}  // namespace nanhound::replay
