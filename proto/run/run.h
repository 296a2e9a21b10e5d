#ifndef NANHOUND_PROTO_RUN_RUN_H_
#define NANHOUND_PROTO_RUN_RUN_H_

// Each process of a run writes its own trace, but the user asks about the run.
// This opens them as one, and answers questions about it.

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "proto/io/trace_folder.h"
#include "proto/io/trace_reader.h"
#include "proto/run/merge.h"
#include "proto/trace.pb.h"

namespace nanhound {

// The traces of one run, with their findings merged.
struct Run {
  std::vector<std::unique_ptr<TraceReader>> traces;  // By rank.
  std::vector<RunFinding> findings;   // Incidents first, earliest first.
  std::vector<std::string> problems;  // What could not be read, in sentences.
};

// Each path is a trace file, or a folder, which stands for its latest run.
// Fails if there is no trace to read at all.
absl::StatusOr<Run> OpenRun(const std::vector<std::string>& paths);

// The run `run_id` in `folder`. It has no traces if no process wrote one.
absl::StatusOr<Run> OpenRunById(const std::string& folder,
                                absl::string_view run_id);

// The finding that `--finding number` names, counted from 0.
absl::StatusOr<const RunFinding*> PickFinding(const Run& run, int number);

// The first finding of a kind that holds a whole step; null if there is none.
const RunFinding* FirstSavedStep(const Run& run);

// Where `nanhound replay` leaves its JSON result for `nanhound report`.
std::string ReplayResultPath(const RunFinding& finding);
// The same for `nanhound compare`.
std::string ComparisonPath(const RunFinding& finding);

// The origin's op in the finding's slice, or null if there is none.
const pb::Op* OriginOp(const pb::Finding& finding);

// What `--finding` calls `found`, which is one of the run's findings.
int FindingNumber(const Run& run, const RunFinding& found);

// The finite values of a series, by step.
std::map<int64_t, double> PointsOf(const pb::Series& series);
// The same for a measure of an optimizer; none if the trace lacks it.
std::map<int64_t, double> PointsOf(const TraceReader& trace,
                                   pb::Series::Measure measure,
                                   uint32_t optimizer);

// If `found` is a NaN or Inf that ended an instability, that one; else null.
const RunFinding* DivergenceBefore(const Run& run, const RunFinding& found);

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

#endif  // NANHOUND_PROTO_RUN_RUN_H_
