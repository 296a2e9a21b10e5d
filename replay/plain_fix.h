// The tracer promotes single ops, so a fix must list every op that handles a
// large value. In plain PyTorch far less is needed: once a tensor is float32,
// most ops that read it give float32 too. This follows the dtypes through a
// slice to find the few places at which float32 has to begin.
#ifndef NANHOUND_REPLAY_PLAIN_FIX_H_
#define NANHOUND_REPLAY_PLAIN_FIX_H_

#include "proto/options.pb.h"
#include "proto/trace.pb.h"

namespace nanhound::replay {

// Extends fix.plain() to cover the sites of `fix` from index `first` on; it
// covers those before already. The result is a plan: only a run of the program
// proves it.
void PlanPlainFix(const pb::Slice& slice, int first, pb::Fix& fix);

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_PLAIN_FIX_H_
