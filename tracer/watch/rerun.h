// Runs a step log again under the tracer, which then knows all that it would
// had it traced the step. The program cannot tell: the rerun writes only to
// storages of its own, and puts each generator back as it was.
#ifndef NANHOUND_TRACER_WATCH_RERUN_H_
#define NANHOUND_TRACER_WATCH_RERUN_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/container/flat_hash_set.h"
#include "tracer/step_log/step_log.h"
#include "tracer/tracer.h"

namespace nanhound {

struct RerunRequest {
  // It runs the entries before this one. If that is all of them, the tracer
  // takes the program's tensors for those of the rerun, and can go on with
  // them.
  uint32_t end = 0;
  bool with_peers = false;  // Else it runs no collective.
  absl::flat_hash_set<uint32_t> failed_checks;
};

struct RerunResult {
  // Why it may not have computed what the program did. Empty if it should have.
  std::string flaw;
  // The failed checks that failed again.
  absl::flat_hash_set<uint32_t> failed_again;
  // The first entry that wrote a tensor which is finite in the rerun only.
  uint32_t first_difference = kNone;
  // A collective that it left out, and that a failed check's tensor came from.
  uint32_t collective = kNone;
  // The program's storages that the tracer now takes for the rerun's.
  absl::flat_hash_set<const c10::StorageImpl*> handed_over;
};

// The calling thread must be inside a RunningOp, so that the hook passes the
// rerun's ops on. It throws nothing that an op throws.
RerunResult RerunLog(const StepLog& log, const RerunRequest& request,
                     Scanners* scanners, Tracer* tracer);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_WATCH_RERUN_H_
