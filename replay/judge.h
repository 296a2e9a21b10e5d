#ifndef NANHOUND_REPLAY_JUDGE_H_
#define NANHOUND_REPLAY_JUDGE_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "replay/execution.h"
#include "replay/precision_plan.h"
#include "replay/program.h"
#include "replay/results.h"

namespace nanhound::replay {

// Decides whether a precision plan cures a slice, from what it remembers of the
// fp32 run. A plan cures if no op raises, no op reads more non-finite elements
// than it does in fp32, and the sinks are as finite as fp32's and within
// kTolerance of them. Methods throw as Execution does.
class Judge {
 public:
  // Requires that no op raises in fp32. `program` must outlive the judge.
  static absl::StatusOr<Judge> Create(Program& program);

  // Waits for the device a number of times that is logarithmic in the slice.
  absl::StatusOr<Trial> Try(const PrecisionPlan& plan) const;

 private:
  explicit Judge(Program& program) : program_(program) {}

  absl::Status StudyReference();
  absl::Status FindFault();
  double InputError(const std::vector<at::Tensor>& inputs) const;
  bool SinksAgree(int op, Execution& run) const;

  Program& program_;
  // CountSound() in fp32, for each float input of each op in turn.
  std::vector<int64_t> sound_;
  std::vector<at::Tensor> sinks_;
  std::vector<at::Tensor> origin_inputs_;
  // Where an elementwise origin is non-finite as recorded; else undefined.
  at::Tensor fault_;
};

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_JUDGE_H_
