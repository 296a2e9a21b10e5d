#ifndef NANHOUND_TOOLS_CLI_REPORT_SECTIONS_H_
#define NANHOUND_TOOLS_CLI_REPORT_SECTIONS_H_

#include <string>
#include <vector>

#include "proto/run/run.h"

namespace nanhound {

// A labelled part of a report, such as "origin". Its lines may hold text from a
// trace, so whoever prints them passes them through Printable().
struct Section {
  std::string label;
  std::vector<std::string> lines;
};

// What the text and HTML reports say of a finding of `run`, below its headline.
// No section is empty. `paths` names the run in the commands it suggests.
std::vector<Section> Explain(const Run& run, const RunFinding& found,
                             const std::vector<std::string>& paths);

// What was not checked or could not be read. No section is empty.
std::vector<Section> ExplainCoverage(const Run& run);

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_REPORT_SECTIONS_H_
