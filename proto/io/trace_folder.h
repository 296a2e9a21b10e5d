#ifndef NANHOUND_PROTO_IO_TRACE_FOLDER_H_
#define NANHOUND_PROTO_IO_TRACE_FOLDER_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

// A folder holds the traces of many runs and hosts. Their names tell them
// apart; docs/format.md gives the form.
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

// An id that sorts after that of every run already in `folder`, even if the
// clock went back.
std::string NewRunId(const std::string& folder);

// Where this process writes its trace: a name that no file has yet.
std::string NewTracePath(const std::string& folder, absl::string_view run_id);

}  // namespace nanhound

#endif  // NANHOUND_PROTO_IO_TRACE_FOLDER_H_
