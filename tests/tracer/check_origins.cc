// For opinfo_sweep.py. For each trace whose path comes in on stdin, replays the
// origin of every finding alone, and prints a line "op<TAB>problem" for each;
// the problem is empty if the outputs are the recorded bits. If they are other
// bits, it ends with their relative error, after "races" if replays differ
// among themselves. Then a blank line.
#include <iostream>
#include <string>

#include "absl/strings/str_cat.h"
#include "proto/base/status_macros.h"
#include "proto/base/text.h"
#include "proto/io/trace_reader.h"
#include "replay/replayer.h"

namespace nanhound {
namespace {

constexpr int kMaxRepeats = 20;

absl::Status RoundTrip(const pb::Finding& finding, const TraceReader& trace) {
  NANHOUND_ASSIGN_OR_RETURN(const auto replayer,
                            replay::Replayer::Create(finding, trace, ""));
  NANHOUND_ASSIGN_OR_RETURN(const replay::OriginCheck check,
                            replayer->ReproduceOriginAlone());
  if (check.bit_exact) return absl::OkStatus();
  const std::string why = absl::StrCat(check.skipped, check.mismatch);
  if (!why.empty()) return absl::UnknownError(why);
  if (!check.error_from_recording) return absl::UnknownError("no saved output");
  const double error = *check.error_from_recording;
  for (int i = 0; i < kMaxRepeats; ++i) {
    NANHOUND_ASSIGN_OR_RETURN(const replay::OriginCheck again,
                              replayer->ReproduceOriginAlone());
    if (again.error_from_recording != error) {
      return absl::UnknownError(absl::StrCat("races ", error));
    }
  }
  return absl::UnknownError(absl::StrCat("other bits ", error));
}

}  // namespace
}  // namespace nanhound

int main() {
  for (std::string path; std::getline(std::cin, path);) {
    const auto trace = nanhound::TraceReader::Open(path);
    if (!trace.ok()) {
      std::cerr << trace.status() << "\n";
      return 1;
    }
    for (const nanhound::pb::Finding& finding : (*trace)->findings()) {
      if (finding.kind() != nanhound::pb::KIND_UNSPECIFIED) continue;
      std::cout << finding.site().op() << "\t" << std::flush;
      std::cout << nanhound::Printable(
                       nanhound::RoundTrip(finding, **trace).message())
                << "\n";
    }
    std::cout << std::endl;
  }
  return 0;
}
