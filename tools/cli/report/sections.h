#ifndef NANHOUND_TOOLS_CLI_REPORT_SECTIONS_H_
#define NANHOUND_TOOLS_CLI_REPORT_SECTIONS_H_

// Which sections a report has, and in what order. To add one, write a function
// that returns its lines, list it in Explain() in sections.cc, and describe it
// in docs/commands.md. The text and the HTML report then both show it.

#include <string>
#include <vector>

#include "proto/run/run.h"
#include "tools/cli/report/section.h"

namespace nanhound {

// What the text and HTML reports say of a finding of `run`, below its headline.
// No section is empty. `paths` names the run in the commands it suggests.
std::vector<Section> Explain(const Run& run, const RunFinding& found,
                             const std::vector<std::string>& paths);

// The run's findings in the order of the text and HTML reports: a divergence
// comes ahead of the NaN that ended it.
std::vector<const RunFinding*> InReportOrder(const Run& run);

// What was not checked or could not be read. No section is empty.
std::vector<Section> ExplainCoverage(const Run& run);

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_REPORT_SECTIONS_H_
