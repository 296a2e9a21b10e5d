#ifndef NANHOUND_TOOLS_CLI_PROCESS_TRACED_PROGRAM_H_
#define NANHOUND_TOOLS_CLI_PROCESS_TRACED_PROGRAM_H_

#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "proto/options.pb.h"
#include "proto/run/run.h"
#include "proto/trace.pb.h"
#include "tools/cli/process/process.h"

namespace nanhound {

inline constexpr char kOptionsVariable[] = "NANHOUND_OPTIONS";

struct TracedRun {
  Exit exit;
  // It has a trace unless the program never started. If the traces cannot be
  // read, run.problems says why: the program's status must survive that.
  Run run;
};

// Runs `launch` under the tracer, as a new run in options.output_dir. Fails
// only before the program starts.
absl::StatusOr<TracedRun> RunTraced(pb::Options options, Launch launch);

// The absolute form of `path`, for a field of pb::Options.
absl::StatusOr<std::string> OptionPath(const std::string& path);

// Writes a trace that holds just `record`, a finding or a summary, on behalf of
// a process that has no tracer. `header` needs no run id or host.
absl::Status WriteLoneRecord(const pb::Options& options, pb::Header header,
                             const pb::Record& record);

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_PROCESS_TRACED_PROGRAM_H_
