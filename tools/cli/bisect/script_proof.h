// fix.py is planned from slices, and changes real dtypes where the tracer's
// promotion does not. So it may raise, or let a later layer overflow, although
// the sites cure the program. Only a run with it, and no promotion, proves it.
#ifndef NANHOUND_TOOLS_CLI_BISECT_SCRIPT_PROOF_H_
#define NANHOUND_TOOLS_CLI_BISECT_SCRIPT_PROOF_H_

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "proto/options.pb.h"
#include "tools/cli/bisect/trial.h"

namespace nanhound {

inline constexpr int kMaxScriptTrials = 4;

struct ScriptProof {
  bool proved = false;
  std::string reason;  // A phrase.
  pb::PlainFix plain;  // What was proved.
  std::optional<double> last_loss;
};

// Whether fix.py could be the whole fix, so that ProveScript() runs trials.
bool CanProveScript(const pb::PlainFix& plain);

// Tries `plain`, and keeps more of the model in fp32 while that fails.
// `fp32_loss` is the reference's. `warnings` is how many the sites left.
absl::StatusOr<ScriptProof> ProveScript(TrialRunner& runner,
                                        const pb::PlainFix& plain,
                                        std::optional<double> fp32_loss,
                                        size_t warnings);

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_BISECT_SCRIPT_PROOF_H_
