// `export` hands saved tensors to the user's own Python. Safetensors is the
// format that loads there without unpickling.
#ifndef NANHOUND_TOOLS_CLI_TENSORS_SAFETENSORS_H_
#define NANHOUND_TOOLS_CLI_TENSORS_SAFETENSORS_H_

#include <filesystem>
#include <vector>

#include "absl/status/status.h"
#include "proto/io/trace_reader.h"
#include "tools/cli/tensors/saved_tensors.h"

namespace nanhound {

// Writes `tensors` as a safetensors file that only its owner can read, holding
// one tensor in memory at a time. Each has its StoredSizes(); a dtype that the
// format lacks is written as bytes, in a further last dimension. Under each
// name, the metadata holds JSON with the true dtype, sizes and strides. Leaves
// no file if it fails.
absl::Status WriteSafetensors(const TraceReader& trace,
                              std::vector<SavedTensor> tensors,
                              const std::filesystem::path& path);

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_TENSORS_SAFETENSORS_H_
