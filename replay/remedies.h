// What to change in the user's program, other than running some sites in fp32.
#ifndef NANHOUND_REPLAY_REMEDIES_H_
#define NANHOUND_REPLAY_REMEDIES_H_

#include "replay/diagnosis.h"
#include "replay/replayer.h"

namespace nanhound::replay {

// Fills in `diagnosis->remedies` from the rest of it: those that cured the
// slice; and for a fault that nothing cured well, or that lies in the data,
// what usually helps, marked as untested. If the tests cannot run, as for want
// of memory, it adds a note.
void AddRemedies(Replayer& replayer, Diagnosis* diagnosis);

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_REMEDIES_H_
