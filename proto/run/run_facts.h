#ifndef NANHOUND_PROTO_RUN_RUN_FACTS_H_
#define NANHOUND_PROTO_RUN_RUN_FACTS_H_

#include <string>
#include <vector>

#include "proto/run/run.h"
#include "proto/trace.pb.h"

namespace nanhound {

// The origin's op in the finding's slice, or null if there is none.
const pb::Op* OriginOp(const pb::Finding& finding);

// What `--finding` calls `found`, which is one of the run's findings.
int FindingNumber(const Run& run, const RunFinding& found);

// The summaries of a run's processes as one: counts add up, `steps` is the
// largest, and `last_loss` is the lowest rank's. It leaves out history,
// repeats and the environment.
pb::Summary TotalSummary(const Run& run);

// All that `trace` says of the environment; what `finding` says, if it is not
// null, takes precedence.
pb::Environment KnownEnvironment(const TraceReader& trace,
                                 const pb::Finding* finding);

// "torch 2.11.0" for each entry, sorted by name.
std::vector<std::string> SortedEntries(
    const google::protobuf::Map<std::string, std::string>& entries,
    const std::string& separator);

}  // namespace nanhound

#endif  // NANHOUND_PROTO_RUN_RUN_FACTS_H_
