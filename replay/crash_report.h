// Some of LibTorch's kernels trust their arguments, and a damaged trace can
// give them any. A caller that asked for JSON or a message must get one even
// then.
#ifndef NANHOUND_REPLAY_CRASH_REPORT_H_
#define NANHOUND_REPLAY_CRASH_REPORT_H_

#include "replay/commands.h"

namespace nanhound::replay {

// From now on, a crash prints `outcome` and ends the process with its status.
void ReportCrashesAs(Outcome outcome);

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_CRASH_REPORT_H_
