// A NaN can be the fault of precision, of the mathematics or of the data, and
// each has another cure. Diagnose() tells them apart by comparing runs of the
// slice in several precisions.
#ifndef NANHOUND_REPLAY_CAUSE_H_
#define NANHOUND_REPLAY_CAUSE_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "proto/replay.pb.h"
#include "replay/replayer.h"
#include "replay/results.h"

namespace nanhound::replay {

enum class Verdict {
  kUnknown,
  kOverflow,
  kRounding,
  kEveryPrecision,
  kData,
  kMixedDtypes,
};

// "underflow or rounding upstream".
absl::string_view VerdictName(Verdict verdict);

// All text in it is printable.
struct Diagnosis {
  std::string device;
  bool device_differs = false;
  // How the replay differs from the recording; empty if it reproduced.
  std::string mismatch;
  std::optional<bool> fp32_cures;
  std::optional<bool> bf16_suffices;
  Verdict verdict = Verdict::kUnknown;
  std::string reason;  // In sentences.
  // Set exactly when the fault is gone from the fp32 run, even if the slice is
  // too short to call that a cure.
  std::optional<int> divergence;
  OriginCheck origin;
  std::vector<RunResult> runs;
  std::vector<std::string> notes;  // In sentences.
  google::protobuf::RepeatedPtrField<pb::Remedy> remedies;

  bool reproduced() const { return mismatch.empty(); }
};

// Whether the origin has fewer non-finite results in fp32 than as recorded.
bool OriginImproves(const pb::Slice& slice, const std::vector<RunResult>& runs);

// Checks the slice against the recording, compares it with fp32 and with each
// of `what_ifs` (see PrecisionPlan), and says what went wrong.
absl::StatusOr<Diagnosis> Diagnose(Replayer& replayer,
                                   std::vector<std::string> what_ifs);

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_CAUSE_H_
