#ifndef NANHOUND_TOOLS_CLI_REPORT_INSTABILITY_SECTIONS_H_
#define NANHOUND_TOOLS_CLI_REPORT_INSTABILITY_SECTIONS_H_

// What the reports say of a loss that left its course.

#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "proto/run/run.h"
#include "tools/cli/report/section.h"

namespace nanhound {

// "the learning rate", "attention logits".
absl::string_view MeasurePhrase(pb::Series::Measure measure);

// "the loss left its course at step 141, from 0.5 to 2.8".
std::string DeparturePhrase(const pb::Finding& finding);

// "attention logits in blocks.1.attn moved first".
std::string FirstMoverPhrase(const pb::Finding& finding);

// What moved first, and what with it. Sections may be empty.
std::vector<Section> ExplainMovements(const RunFinding& found);

// Whether precision is to blame, and the command that tells more.
std::vector<Section> ExplainPrecision(const RunFinding& found,
                                      const std::string& finding_words);

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_REPORT_INSTABILITY_SECTIONS_H_
