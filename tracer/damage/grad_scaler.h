// GradScaler overflows on purpose: it raises the scale until the gradients are
// non-finite, skips that step and lowers the scale. It also skips, in silence
// and for ever, steps that no scale can save. This tells the two apart.
#ifndef NANHOUND_TRACER_DAMAGE_GRAD_SCALER_H_
#define NANHOUND_TRACER_DAMAGE_GRAD_SCALER_H_

#include <cstdint>
#include <optional>
#include <string>

#include "tracer/finding/finding_builder.h"
#include "tracer/tape/tape.h"

namespace nanhound {

// Takes GradScaler's ops as they settle. Guarded by the Tracer's lock.
class SkippedSteps {
 public:
  // For its check of the gradients.
  void OnUnscale(const Op& op);
  // For its last op of a step. Gives an incident if too many steps in a row
  // were skipped over births that a lower scale does not remove.
  std::optional<FindingRequest> OnUpdate(const Op& op);

  // What has reached the gradients of the current step. It may be null.
  const Chain& chain() const { return chain_; }
  // A phrase on the harmless overflows so far; empty if there were none.
  std::string DescribeProbes() const;

 private:
  Chain chain_;
  Shared<Value> gradient_;
  int in_a_row_ = 0;
  uint64_t probes_ = 0;  // Steps skipped only because the scale was too high.
  int64_t first_probe_ = 0;
  int64_t last_probe_ = 0;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_DAMAGE_GRAD_SCALER_H_
