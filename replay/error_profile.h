// A verdict does not show where in the step the error grows. Keeping each op's
// result from three runs would take far too much memory, so this keeps a few
// elements of each, and estimates the errors from those.
#ifndef NANHOUND_REPLAY_ERROR_PROFILE_H_
#define NANHOUND_REPLAY_ERROR_PROFILE_H_

#include <ATen/core/Tensor.h>

#include <array>
#include <vector>

#include "proto/replay.pb.h"
#include "replay/execution.h"

namespace nanhound::replay {

// Methods throw if memory runs out. `slice` must outlive it. Not thread-safe.
class ErrorProfile {
 public:
  enum Run { kRecorded, kReference, kPerturbed };

  explicit ErrorProfile(const pb::Slice& slice)
      : slice_(slice), samples_(slice.ops_size()) {}

  // Just after op `index` has run.
  void Add(Run run, Execution& execution, int index);
  // Once all three runs are done. It waits for the device.
  std::vector<pb::Comparison::OpError> Errors() const;

 private:
  const pb::Slice& slice_;
  std::vector<std::array<at::Tensor, 3>> samples_;  // By op and run.
};

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_ERROR_PROFILE_H_
