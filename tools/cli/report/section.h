#ifndef NANHOUND_TOOLS_CLI_REPORT_SECTION_H_
#define NANHOUND_TOOLS_CLI_REPORT_SECTION_H_

#include <string>
#include <vector>

namespace nanhound {

// A labelled part of a report, such as "origin". Its lines may hold text from a
// trace, so whoever prints them passes them through Printable().
struct Section {
  std::string label;
  std::vector<std::string> lines;
};

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_REPORT_SECTION_H_
