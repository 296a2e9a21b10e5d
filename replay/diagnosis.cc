#include "replay/diagnosis.h"

namespace nanhound::replay {

bool OriginImproves(const pb::Slice& slice,
                    const std::vector<RunResult>& runs) {
  const size_t origin = slice.origin();
  if (origin >= runs[kReferenceRun].ops.size()) return false;
  return origin >= runs[kRecordedRun].ops.size() ||
         runs[kReferenceRun].ops[origin].non_finite() <
             runs[kRecordedRun].ops[origin].non_finite();
}

absl::string_view VerdictName(Verdict verdict) {
  switch (verdict) {
    case Verdict::kOverflow:
      return "overflow";
    case Verdict::kRounding:
      return "underflow or rounding upstream";
    case Verdict::kEveryPrecision:
      return "bad in every precision";
    case Verdict::kData:
      return "came in with the data";
    case Verdict::kMixedDtypes:
      return "mixed dtypes";
    case Verdict::kUnknown:
      break;
  }
  return "unknown";
}

}  // namespace nanhound::replay
