#ifndef NANHOUND_TOOLS_CLI_REPORT_HTML_FIGURES_H_
#define NANHOUND_TOOLS_CLI_REPORT_HTML_FIGURES_H_

// The figures of the HTML report. Each is empty if the trace lacks its data.

#include <cstdint>
#include <string>

#include "proto/replay.pb.h"
#include "proto/run/run.h"

namespace nanhound {

// Where the non-finite elements lie in the origin's output, or its bad input.
std::string BadElementMap(const RunFinding& found);

// The magnitude at the origin's site over the steps, against the dtype's limit.
std::string HistoryChart(const RunFinding& found);

// The error of each op in each precision, if the finding has been replayed.
std::string ReplayTable(const RunFinding& found);

// A measure of an optimizer over the run, with its instabilities marked.
std::string RunChart(const Run& run, const TraceReader& trace,
                     pb::Series::Measure measure, uint32_t optimizer);

// How far each module's measures are from what was usual before `event_step`.
std::string ModuleMap(const TraceReader& trace, int64_t event_step);

// The error of each op of a compared step. `finding` keeps its links apart from
// another's.
std::string ErrorChart(const pb::Comparison& comparison, int finding);

// The sites that came closest to fp16's limit.
std::string HeadroomTable(const Run& run);

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_REPORT_HTML_FIGURES_H_
