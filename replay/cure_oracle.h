// Bisection asks again and again whether some ops in fp32 are enough. A finite
// result is not proof: an overflow can vanish, and leave a wrong value behind.
// The oracle compares each trial with the run that has every op in fp32.
#ifndef NANHOUND_REPLAY_CURE_ORACLE_H_
#define NANHOUND_REPLAY_CURE_ORACLE_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "replay/execution.h"
#include "replay/loaded_slice.h"
#include "replay/precision_plan.h"
#include "replay/results.h"

namespace nanhound::replay {

// Decides whether a precision plan cures a slice, from what it remembers of the
// fp32 run. A plan cures if no op raises, no op reads more non-finite elements
// than it does in fp32, and the sinks are as finite as fp32's and within
// kTolerance of them. Methods throw as Execution does.
//
// A fault in the optimizer is a special case. Adam divides a gradient by its
// own magnitude, so rounding noise in a tiny gradient changes the whole update,
// and matching fp32 would take most of the model. So if the recorded gradients
// are within kTolerance of fp32's, the fp32 run starts only at the optimizer.
class CureOracle {
 public:
  // Requires that no op raises in fp32. `loaded` must outlive the oracle.
  static absl::StatusOr<CureOracle> Create(LoadedSlice& loaded);

  // Waits for the device a number of times that is logarithmic in the slice.
  absl::StatusOr<Trial> Try(const PrecisionPlan& plan) const;

  // Where the fp32 run starts. A plan that promotes all from here on cures.
  int first() const { return first_; }

 private:
  CureOracle(LoadedSlice& loaded, int first) : loaded_(loaded), first_(first) {}

  absl::Status StudyReference();
  absl::Status FindFault();
  bool CanStandInFor(const CureOracle& exact) const;
  double InputError(const std::vector<at::Tensor>& inputs) const;
  bool SinksAgree(int op, Execution& run) const;

  LoadedSlice& loaded_;
  int first_;
  std::vector<at::Tensor> gradients_;  // Of the last op before the optimizer.
  // CountSound() in fp32, for each float input of each op in turn.
  std::vector<int64_t> sound_;
  std::vector<at::Tensor> sinks_;
  std::vector<at::Tensor> origin_inputs_;
  // Where an elementwise origin is non-finite as recorded; else undefined.
  at::Tensor fault_;
};

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_CURE_ORACLE_H_
