#ifndef NANHOUND_TOOLS_CLI_REPORT_OUTCOME_H_
#define NANHOUND_TOOLS_CLI_REPORT_OUTCOME_H_

// What the text and HTML reports say of a run as a whole. Only a run that was
// watched from start to end is said to have "no findings". The results may hold
// text from a trace, so whoever prints them passes them through Printable().

#include <string>

#include "proto/run/run.h"

namespace nanhound {

// "the run was not fully checked. Missed: ...", with the cause and the remedy.
// Empty if the run has no blind spot.
std::string BlindPhrase(const Run& run);

// For a run with no finding and no blind spot: "no findings in 48210 ops over
// 40 steps."
std::string QuietPhrase(const Run& run);

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_REPORT_OUTCOME_H_
