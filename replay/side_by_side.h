// To show where a precision goes wrong, each op's result is compared with the
// same op's in fp32. Keeping one whole run for that would take too much memory,
// so all runs advance together.
#ifndef NANHOUND_REPLAY_SIDE_BY_SIDE_H_
#define NANHOUND_REPLAY_SIDE_BY_SIDE_H_

#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "replay/execution.h"
#include "replay/loaded_slice.h"
#include "replay/results.h"

namespace nanhound::replay {

// Called after op `op` with the runs that it did not fail in, by index; the
// others are null.
using AfterOp =
    absl::FunctionRef<void(int op, const std::vector<Execution*>& runs)>;

// Runs the slice as recorded, in fp32 and in each of `what_ifs`, in that order
// in the result, and measures each op against fp32. Throws as Execution does.
absl::StatusOr<std::vector<RunResult>> RunSideBySide(
    LoadedSlice& loaded, const std::vector<std::string>& what_ifs,
    AfterOp after_op);

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_SIDE_BY_SIDE_H_
