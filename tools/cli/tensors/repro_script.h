// `export` writes a script that shows the fault with torch alone, as for a bug
// report. The user will run it, and the trace may be a stranger's.
#ifndef NANHOUND_TOOLS_CLI_TENSORS_REPRO_SCRIPT_H_
#define NANHOUND_TOOLS_CLI_TENSORS_REPRO_SCRIPT_H_

#include <string>

#include "absl/status/statusor.h"
#include "proto/trace.pb.h"

namespace nanhound {

// A Python script that calls `op` of `slice` on the tensors in the
// inputs.safetensors beside it, named as by InputTensors().
//
// Text from the trace enters it only as an escaped string literal, or as an
// identifier that was checked. Fails if the op is unsafe to run, or if an
// argument cannot be written so.
absl::StatusOr<std::string> ReproScript(const pb::Slice& slice,
                                        const pb::Op& op);

// The same, for the op that holds the inputs of `graph`. The script runs the
// graph with and without torch.compile.
absl::StatusOr<std::string> GraphScript(const pb::Slice& slice,
                                        const pb::Op& op,
                                        const pb::CompiledGraph& graph);

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_TENSORS_REPRO_SCRIPT_H_
