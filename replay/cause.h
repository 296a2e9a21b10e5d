// A NaN can be the fault of precision, of the mathematics or of the data, and
// each has another cure. Diagnose() tells them apart by comparing runs of the
// slice in several precisions.
#ifndef NANHOUND_REPLAY_CAUSE_H_
#define NANHOUND_REPLAY_CAUSE_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "replay/diagnosis.h"
#include "replay/replayer.h"

namespace nanhound::replay {

// Checks the slice against the recording, compares it with fp32 and with each
// of `what_ifs` (see PrecisionPlan), and says what went wrong.
absl::StatusOr<Diagnosis> Diagnose(Replayer& replayer,
                                   std::vector<std::string> what_ifs);

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_CAUSE_H_
