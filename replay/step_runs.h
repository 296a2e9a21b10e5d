// Runs a saved step in one mix of precisions after another, and measures each
// run against fp32 by the step's subjects: its loss, gradients and updates.
#ifndef NANHOUND_REPLAY_STEP_RUNS_H_
#define NANHOUND_REPLAY_STEP_RUNS_H_

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "proto/replay.pb.h"
#include "replay/error_profile.h"
#include "replay/execution.h"

namespace nanhound::replay {

// The first that disagrees is the one to explain.
enum StepMeasure {
  kGradients,
  kOutputs,
  kLostUpdates,
  kUpdates,
  kLoss,
  kMeasureCount
};
// Empty where the step has no such tensors.
using StepErrors = std::array<std::optional<double>, kMeasureCount>;

// The same for all calls of an op at a line, in whichever modules.
std::string LineKey(const pb::Site& site);

// In every run, the integers, truth values and random numbers are those of the
// first. So a choice that flips, such as an argmax, adds no error. Methods
// throw if memory runs out. `loaded` must outlive it. Not thread-safe.
class StepRuns {
 public:
  explicit StepRuns(LoadedSlice& loaded);

  // Call it first. It runs the step as recorded and in fp32.
  absl::StatusOr<StepErrors> Recorded();
  // In fp32, with each weight off by up to this share of itself.
  absl::StatusOr<StepErrors> Perturbed(double share);
  absl::StatusOr<StepErrors> With(const PrecisionPlan& plan);
  // Moves on to op `index`, which is the next, and runs it.
  absl::Status Step(Execution& execution, int index, double perturbation = 0);

  // The weights of which the recorded run lost most of the update.
  const std::vector<pb::Comparison::LostUpdate>& lost_updates() const {
    return lost_updates_;
  }
  bool LosesUpdate(uint32_t storage) const;
  // Of Recorded() and Perturbed().
  const ErrorProfile& profile() const { return profile_; }

 private:
  using Values = std::vector<at::Tensor>;  // By subject.

  absl::StatusOr<Values> Run(const PrecisionPlan& plan, double perturbation,
                             std::optional<ErrorProfile::Run> profiled);
  void Pin(Execution& execution, int index);
  void FindLostUpdates(const Values& recorded);
  StepErrors ErrorsOf(const Values& values) const;

  LoadedSlice& loaded_;
  ErrorProfile profile_;
  // By op: the weights that it loads, and the subjects that it makes final.
  std::vector<std::vector<int>> loads_;
  std::vector<std::vector<int>> finishes_;
  absl::flat_hash_map<std::pair<int, int>, at::Tensor>
      pinned_;  // By op and output.
  Values current_;
  Values reference_;
  std::vector<bool> loses_update_;  // By subject.
  std::vector<pb::Comparison::LostUpdate> lost_updates_;
};

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_STEP_RUNS_H_
