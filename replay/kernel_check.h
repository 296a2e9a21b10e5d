// A run in fp32 cannot show a kernel that is wrong there too, or that has no
// fp32 form: TF32, a fused attention, a custom op. So this holds single calls
// against the same op, on the same inputs, in a wider dtype.
#ifndef NANHOUND_REPLAY_KERNEL_CHECK_H_
#define NANHOUND_REPLAY_KERNEL_CHECK_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/replay.pb.h"
#include "replay/loaded_slice.h"
#include "replay/step_runs.h"

namespace nanhound::replay {

struct KernelCheck {
  // Those whose error is far beyond rounding, the worst first, one for a site.
  std::vector<pb::Comparison::Kernel> inexact;
  std::vector<std::string> unchecked;  // Ops that take no wider dtype.
};

// Runs the step once as recorded. It checks the first call of each op at each
// line and shape, but for torch's pointwise ops, copies and random ops. It
// throws if memory runs out.
absl::StatusOr<KernelCheck> CheckKernels(LoadedSlice& loaded, StepRuns& runs);

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_KERNEL_CHECK_H_
