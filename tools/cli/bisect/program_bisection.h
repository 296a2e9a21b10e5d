// A slice holds part of one step, so a fix that cures it may still fail on the
// program. This searches on the program itself: it runs it, bisects what went
// wrong, and runs it again with the sites found, until it is clean. Then it
// compares the result with a run in fp32, and proves fix.py.
#ifndef NANHOUND_TOOLS_CLI_BISECT_PROGRAM_BISECTION_H_
#define NANHOUND_TOOLS_CLI_BISECT_PROGRAM_BISECTION_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/options.pb.h"
#include "proto/replay.pb.h"
#include "tools/cli/bisect/options.h"
#include "tools/cli/bisect/script_proof.h"

namespace nanhound {

struct FixOutcome {
  bool verified = false;
  std::string reason;
  pb::Fix fix;  // As far as the search got.
  std::optional<bool> fp32_cures;
  std::vector<std::string> advice;  // Besides PlainAdvice() of the fix.
  google::protobuf::RepeatedPtrField<pb::Remedy> remedies;
  std::vector<std::string> warnings;  // That remain with the fix.
  int runs = 0;                       // Those of the proof included.
  int64_t steps = 0;                  // Of the last run with the sites.
  bool cut_short = false;             // The program would have gone on.
  std::optional<double> last_loss;
  std::optional<double> fp32_last_loss;
  ScriptProof script;
  bool prefer_script = false;  // Its loss is clearly nearer to fp32's.
  std::string files;           // What became of the user's, in a sentence.
  int interrupt = 0;           // A signal that ended the search.
};

// Progress and the program's own output go to stderr.
absl::StatusOr<FixOutcome> SearchForFix(const BisectFlags& flags);

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_BISECT_PROGRAM_BISECTION_H_
