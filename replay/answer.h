// Puts what replay measured into the messages that leave this process.
#ifndef NANHOUND_REPLAY_ANSWER_H_
#define NANHOUND_REPLAY_ANSWER_H_

#include "proto/replay.pb.h"
#include "replay/cause.h"

namespace nanhound::replay {

pb::Replay ReplayMessage(const pb::Slice& slice, const Diagnosis& diagnosis);

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_ANSWER_H_
