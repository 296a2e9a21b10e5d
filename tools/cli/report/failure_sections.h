#ifndef NANHOUND_TOOLS_CLI_REPORT_FAILURE_SECTIONS_H_
#define NANHOUND_TOOLS_CLI_REPORT_FAILURE_SECTIONS_H_

#include <vector>

#include "proto/run/run.h"
#include "tools/cli/report/section.h"

namespace nanhound {

// What a report says of an op's error, a device-side assert or an exception.
// Sections that do not apply to `found` are empty.
std::vector<Section> ExplainFailure(const Run& run, const RunFinding& found);

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_REPORT_FAILURE_SECTIONS_H_
