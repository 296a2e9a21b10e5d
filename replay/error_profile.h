// A verdict does not show where in the step the error grows. Keeping each op's
// result from three runs would take far too much memory, so this keeps a few
// elements of each, and estimates the errors from those.
#ifndef NANHOUND_REPLAY_ERROR_PROFILE_H_
#define NANHOUND_REPLAY_ERROR_PROFILE_H_

#include <ATen/core/Tensor.h>

#include <array>
#include <map>
#include <optional>
#include <vector>

#include "proto/replay.pb.h"
#include "replay/execution.h"

namespace nanhound::replay {

// Methods throw if memory runs out. `slice` must outlive it. Not thread-safe.
class ErrorProfile {
 public:
  enum Run { kRecorded, kReference, kPerturbed };

  explicit ErrorProfile(const pb::Slice& slice);

  // Just after op `index` has run.
  void Add(Run run, Execution& execution, int index);
  // Once all three runs are done. It waits for the device.
  std::vector<pb::Comparison::OpError> Errors() const;

  // Of a COMPILED_RESULT: how far rounding, of the ops or of the weights, takes
  // it from fp32. Empty if that is not known.
  std::optional<double> NoiseOf(int subject) const;

 private:
  using Samples = std::array<at::Tensor, 3>;  // By run.

  const pb::Slice& slice_;
  std::vector<Samples> samples_;              // By op.
  std::vector<Samples> subject_samples_;      // By subject.
  std::multimap<int, int> compiled_results_;  // The subjects, by op.
};

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_ERROR_PROFILE_H_
