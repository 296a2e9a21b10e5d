// A rerun that needs the results of collectives, as FSDP's does, has to run
// them again, and would hang if a peer did not. So the ranks vote first. The
// front end carries the vote, since it has the job's store.
#ifndef NANHOUND_TRACER_WATCH_PEERS_H_
#define NANHOUND_TRACER_WATCH_PEERS_H_

#include <cstdint>

#include "tracer/step_log/step_log.h"

namespace nanhound {

// Answers "yes" on every rank if all ask about the same topic within a few
// seconds, and else on none. It may take the GIL.
using PeerVote = const char* (*)(const char* topic);
// Thread-safe.
void SetPeerVote(PeerVote vote);

// Whether a rerun can go on without this collective, on the rank's own values.
// That is so for all that DDP runs.
bool CanLeaveOut(const LogEntry& collective);

// Whether the log has collectives that cannot be left out.
bool NeedsPeers(const StepLog& log);
// And whether every rank is about to rerun the same ones.
bool PeersRerunToo(const StepLog& log, int64_t step);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_WATCH_PEERS_H_
