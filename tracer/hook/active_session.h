// The one session of the process, which the hook feeds. Thread-safe.
#ifndef NANHOUND_TRACER_HOOK_ACTIVE_SESSION_H_
#define NANHOUND_TRACER_HOOK_ACTIVE_SESSION_H_

#include <memory>

#include "absl/status/status.h"
#include "proto/options.pb.h"
#include "tracer/session.h"

namespace nanhound {

// Null if the process is not being traced.
std::shared_ptr<Session> ActiveSession();
absl::Status StartSession(const pb::Options& options);
// For a session that wraps the active one, or the reverse.
void ReplaceSession(std::shared_ptr<Session> session);
// Settles every verdict and closes the trace.
void StopSession();

}  // namespace nanhound

#endif  // NANHOUND_TRACER_HOOK_ACTIVE_SESSION_H_
