#ifndef NANHOUND_PROTO_RUN_MERGE_H_
#define NANHOUND_PROTO_RUN_MERGE_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "proto/io/trace_reader.h"
#include "proto/trace.pb.h"

namespace nanhound {

// A finding as the user sees it. It must not outlive its trace.
struct RunFinding {
  const TraceReader* trace = nullptr;  // Holds the origin and its tensors.
  // A copy. Where one process sent a birth and another was damaged by it, this
  // is the sender's finding as an incident, with the receiver's damage.
  pb::Finding finding;
  uint64_t count = 1;                // How often it happened.
  std::vector<int> receiving_ranks;  // Other ranks that it spread to.
};

// The findings of one run's traces as the user sees them: a fault that spread
// between processes is one finding, at its origin. docs/format.md gives the
// rules and the order.
std::vector<RunFinding> MergeFindings(
    const std::vector<std::unique_ptr<TraceReader>>& traces);

}  // namespace nanhound

#endif  // NANHOUND_PROTO_RUN_MERGE_H_
