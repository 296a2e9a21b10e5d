#include <iostream>

#include "absl/strings/str_cat.h"
#include "proto/base/file.h"
#include "proto/base/status_macros.h"
#include "proto/base/text.h"
#include "proto/run/run.h"
#include "tools/cli/commands/commands.h"
#include "tools/cli/report/html/page.h"

namespace nanhound {

absl::StatusOr<int> ReportCommand(const ReportFlags& flags) {
  NANHOUND_ASSIGN_OR_RETURN(const Run run, OpenRun(flags.paths));
  if (TraceReader::Open(flags.output).ok()) {
    return absl::InvalidArgumentError(
        absl::StrCat(flags.output, " is a trace; -o names the page to write"));
  }
  NANHOUND_RETURN_IF_ERROR(
      WritePrivateFile(flags.output, HtmlReport(run, flags.paths)));
  std::cerr << "nanhound: wrote " << Printable(flags.output) << "\n";
  return 0;
}

}  // namespace nanhound
