// An overflow is often only the last symptom of a run that is diverging. fp32
// then makes the NaN go away, or come later, and cures nothing. These tell such
// runs from those in which precision is the whole fault.
#ifndef NANHOUND_TOOLS_CLI_BISECT_COURSE_H_
#define NANHOUND_TOOLS_CLI_BISECT_COURSE_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "proto/trace.pb.h"

namespace nanhound {

// A phrase if the losses, spread evenly over `steps`, end far above their best
// level, by more than their noise explains. It ignores those from the first
// non-finite one on, and cannot judge fewer than 20.
std::optional<std::string> LeftCourse(std::vector<double> losses,
                                      int64_t steps);

// A phrase if a site's magnitudes were multiplying step after step when the
// history ends, so that they would outgrow fp32 too.
std::optional<std::string> KeepsGrowing(const pb::History& history);

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_BISECT_COURSE_H_
