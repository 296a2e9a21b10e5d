#ifndef NANHOUND_TOOLS_CLI_REPORT_HTML_PAGE_H_
#define NANHOUND_TOOLS_CLI_REPORT_HTML_PAGE_H_

#include <string>
#include <vector>

#include "proto/run/run.h"

namespace nanhound {

// One self-contained page with no script. `paths` is how the user names the
// run.
std::string HtmlReport(const Run& run, const std::vector<std::string>& paths);

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_REPORT_HTML_PAGE_H_
