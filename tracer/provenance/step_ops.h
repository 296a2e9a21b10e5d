// For --whole-step, a slice reaches back to the step's weights and batch. The
// window cannot hold all the tensors in between, and a replay computes them
// anyway. So this keeps the step's ops after they leave the window, with only
// the data that a replay has to load. Guarded by the Tracer's lock.
#ifndef NANHOUND_TRACER_PROVENANCE_STEP_OPS_H_
#define NANHOUND_TRACER_PROVENANCE_STEP_OPS_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "tracer/tape/tape.h"

namespace nanhound {

// A finding's record would outgrow what a trace takes.
inline constexpr size_t kMaxOpsOfWholeStep = 20'000;

// Drawn numbers count as data. An op on other ranks or on opaque tensors could
// not be run.
bool CanReplay(const Op& op);

class StepOps {
 public:
  // For each op that leaves the window, which still holds it.
  void Keep(const Shared<Op>& op);
  // Lets go of the data of ops that nothing else holds any more. False if there
  // were none.
  bool DropComputed();
  // False if it held nothing.
  bool Clear();

 private:
  int64_t step_ = 0;
  std::vector<Shared<Op>> bare_;
  std::vector<Shared<Op>> with_data_;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_PROVENANCE_STEP_OPS_H_
