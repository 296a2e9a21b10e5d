#ifndef NANHOUND_PROTO_RUN_MERGE_H_
#define NANHOUND_PROTO_RUN_MERGE_H_

#include <memory>
#include <vector>

#include "proto/io/trace_reader.h"
#include "proto/run/run.h"

namespace nanhound {

// The findings of one run's traces as the user sees them: a fault that spread
// between processes is one finding, at its origin. docs/format.md gives the
// rules and the order.
std::vector<RunFinding> MergeFindings(
    const std::vector<std::unique_ptr<TraceReader>>& traces);

}  // namespace nanhound

#endif  // NANHOUND_PROTO_RUN_MERGE_H_
