#ifndef NANHOUND_TOOLS_CLI_REPORT_TEXT_REPORT_H_
#define NANHOUND_TOOLS_CLI_REPORT_TEXT_REPORT_H_

#include <string>
#include <vector>

#include "proto/run/run.h"
#include "tools/cli/report/section.h"

namespace nanhound {

struct ReportScope {
  std::vector<std::string> paths;    // How the user names the run.
  const RunFinding* only = nullptr;  // One of the run's findings, or all.
  bool environment = false;
  bool stack = false;
  bool tensors = false;
};

// The report for a terminal. It holds no control character but line ends.
// If the run has blind spots, its last line gives them.
std::string TextReport(const Run& run, const ReportScope& scope);

// Indented lines, each section's label before its first.
std::string SectionsText(const std::vector<Section>& sections);

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_REPORT_TEXT_REPORT_H_
