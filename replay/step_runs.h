// Runs a saved step in one mix of precisions after another, and measures each
// run against fp32 by the step's subjects: its loss, gradients and updates.
#ifndef NANHOUND_REPLAY_STEP_RUNS_H_
#define NANHOUND_REPLAY_STEP_RUNS_H_

#include <ATen/core/Tensor.h>

#include <array>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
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
  absl::Status Step(Execution& execution, int index);

  // The weights of which the recorded run lost most of the update.
  std::vector<pb::Comparison::LostUpdate> LostUpdates() const;
  bool LosesUpdate(uint32_t storage) const;
  // Of Recorded() and Perturbed().
  const ErrorProfile& profile() const { return profile_; }

 private:
  // Over the subjects of one measure, squared.
  struct Norms {
    double error = 0;
    double reference = 0;
  };
  using Sums = std::array<std::optional<Norms>, kMeasureCount>;
  // Gets each subject's number and its value, as soon as that is final.
  using Take = absl::FunctionRef<void(int, const at::Tensor&)>;

  absl::Status Run(const PrecisionPlan& plan, double perturbation,
                   std::optional<ErrorProfile::Run> profiled, Take take);
  absl::StatusOr<StepErrors> RunAndMeasure(
      const PrecisionPlan& plan, double perturbation,
      std::optional<ErrorProfile::Run> profiled);
  absl::Status Finish(Execution& execution, int index);
  void Pin(Execution& execution, int index);
  void Keep(int subject, const at::Tensor& value);
  void NoteIfLost(int subject, const at::Tensor& recorded,
                  const at::Tensor& reference);
  void AddError(int subject, const at::Tensor& value,
                const at::Tensor& reference, Sums& sums) const;
  static StepErrors ErrorsOf(const Sums& sums);

  LoadedSlice& loaded_;
  ErrorProfile profile_;
  // By op: the weights that it loads, those that it is the first to write, and
  // the subjects that it makes final.
  std::vector<std::vector<int>> loads_;
  std::vector<std::vector<int>> first_writes_;
  std::vector<std::vector<int>> finishes_;
  // By op and output.
  absl::flat_hash_map<std::pair<int, int>, Shelf::Handle> pinned_;
  // By subject: its value in fp32, or as recorded until that is known.
  std::vector<Shelf::Handle> kept_;
  std::map<int, double> lost_shares_;  // By subject.
};

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_STEP_RUNS_H_
