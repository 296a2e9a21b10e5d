// What replay has learnt about a fault. Diagnose() in cause.h fills it in.
#ifndef NANHOUND_REPLAY_DIAGNOSIS_H_
#define NANHOUND_REPLAY_DIAGNOSIS_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "proto/replay.pb.h"
#include "proto/trace.pb.h"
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

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_DIAGNOSIS_H_
