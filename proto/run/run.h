#ifndef NANHOUND_PROTO_RUN_RUN_H_
#define NANHOUND_PROTO_RUN_RUN_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "proto/io/trace_reader.h"
#include "proto/trace.pb.h"

namespace nanhound {

// An id that sorts after that of every run already in `folder`, even if the
// clock went back.
std::string NewRunId(const std::string& folder);

// Where this process writes its trace: a name that no file has yet.
std::string NewTracePath(const std::string& folder, absl::string_view run_id);

// A finding as the user sees it. The pointers are into the Run that holds it.
struct RunFinding {
  const TraceReader* trace = nullptr;  // Holds the origin and its tensors.
  // A copy. Where one process sent a birth and another was damaged by it, this
  // is the sender's finding as an incident, with the receiver's damage.
  pb::Finding finding;
  uint64_t count = 1;                // How often it happened.
  std::vector<int> receiving_ranks;  // Other ranks that it spread to.
};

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

// Where `nanhound replay` leaves its JSON result for `nanhound report`.
std::string ReplayResultPath(const RunFinding& finding);

}  // namespace nanhound

#endif  // NANHOUND_PROTO_RUN_RUN_H_
