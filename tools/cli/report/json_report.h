#ifndef NANHOUND_TOOLS_CLI_REPORT_JSON_REPORT_H_
#define NANHOUND_TOOLS_CLI_REPORT_JSON_REPORT_H_

// What `nanhound show --json` prints; docs/commands.md lists the fields.

#include <string>

#include "proto/run/run.h"
#include "tools/cli/tensors/saved_tensors.h"
#include "tools/cli/tensors/tensor_values.h"

namespace nanhound {

// With every finding of `run`, or with `only` that one if it is not null.
std::string JsonReport(const Run& run, const RunFinding* only);

std::string JsonTensor(const SavedTensor& saved, const TensorValues& values);

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_REPORT_JSON_REPORT_H_
