// Linux has several system calls for each file operation, and their arguments
// lie in another process. This turns one that seccomp holds into a question for
// TrialFiles, and carries the answer out.
#ifndef NANHOUND_TOOLS_CLI_BISECT_FILE_CALLS_H_
#define NANHOUND_TOOLS_CLI_BISECT_FILE_CALLS_H_

#include <vector>

#include "tools/cli/bisect/trial_files.h"

namespace nanhound {

// The numbers of the calls that a filter must hold.
std::vector<int> GuardedCalls();

// Reads one call from the seccomp descriptor `listener`, and answers it. A call
// that could change a file fails, rather than runs, if it cannot be decided.
void AnswerNextCall(int listener, TrialFiles& files);

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_BISECT_FILE_CALLS_H_
