#ifndef NANHOUND_REPLAY_CRASH_REPORT_H_
#define NANHOUND_REPLAY_CRASH_REPORT_H_

#include "replay/commands.h"

namespace nanhound::replay {

// From now on, a crash ends the process with `outcome`. Some of LibTorch's
// kernels trust their arguments, and a damaged trace can give them any.
void ReportCrashesAs(Outcome outcome);

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_CRASH_REPORT_H_
