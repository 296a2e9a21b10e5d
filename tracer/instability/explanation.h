// A loss also rises when the task gets harder, a schedule restarts or a rival
// network gains. So a departure counts as an instability only if something else
// moved that accounts for it. This looks for that in the history.
// docs/instability.md has the rules and their reasons.
#ifndef NANHOUND_TRACER_INSTABILITY_EXPLANATION_H_
#define NANHOUND_TRACER_INSTABILITY_EXPLANATION_H_

#include <cstdint>
#include <optional>

#include "proto/trace.pb.h"
#include "tracer/instability/history.h"
#include "tracer/instability/loss_course.h"

namespace nanhound {

// What else is known of the loss that departed.
struct LossFacts {
  uint32_t optimizer = 0;
  int64_t first_step = 0;  // At which it was seen.
  bool has_rival = false;  // Another loss is being trained beside it.
  // In the departure's first step, a few samples made most of it.
  bool from_few_samples = false;
};

struct Explanation {
  pb::Instability instability;
  std::optional<OpContext> context;  // Of what moved first.
};

// Nothing if the departure is no instability.
std::optional<Explanation> Explain(const Departure& departure,
                                   const LossFacts& facts,
                                   const History& history);

// Whether a sign that may come ahead of the loss has moved, from the sample
// before to that of `step`.
bool SignsMovedAt(const History& history, int64_t step);
bool RateRoseSince(const History& history, uint32_t optimizer, int64_t step);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_INSTABILITY_EXPLANATION_H_
