#ifndef NANHOUND_PROTO_IO_TRACE_FOLDER_H_
#define NANHOUND_PROTO_IO_TRACE_FOLDER_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"

// The names of trace files. NewRunId() and NewTracePath() in run.h make them.
namespace nanhound {

struct TraceFile {
  std::string path;
  std::string run_id;
  std::string host;
};

// The traces in `folder`, the latest run first. Files are known by their names,
// so that old runs cost nothing to pass over. A renamed one is known by its
// header.
absl::StatusOr<std::vector<TraceFile>> ListTraces(const std::string& folder);

}  // namespace nanhound

#endif  // NANHOUND_PROTO_IO_TRACE_FOLDER_H_
