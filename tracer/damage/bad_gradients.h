// Training loops seldom die of a non-finite gradient. They skip the step or
// clean the gradient, in silence, and some never learn again. But a loss scaler
// skips on purpose: it raises the scale until the gradients overflow, and then
// lowers it. This tells these apart by what the ops do, so it needs to know no
// scaler or trainer by name.
#ifndef NANHOUND_TRACER_DAMAGE_BAD_GRADIENTS_H_
#define NANHOUND_TRACER_DAMAGE_BAD_GRADIENTS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tracer/finding/finding_builder.h"
#include "tracer/tape/tape.h"

namespace nanhound {

// A round is a backward pass and what the program does with its gradients.
// Guarded by the Tracer's lock.
class BadGradients {
 public:
  // For each op and check as it settles. As a round ends, it may give an
  // incident, or the warning of rounds that have turned out not to be one.
  std::optional<FindingRequest> Follow(const Op& op);
  // The next ops will not be seen, so it ends the round and holds nothing back.
  // It goes on counting the lost rounds in a row, until ForgetLostRounds().
  std::vector<FindingRequest> Flush();
  void ForgetLostRounds() { lost_in_a_row_ = probes_in_a_row_ = 0; }

  // Those that it may yet report. Some may be null.
  std::vector<Chain> chains() const;
  // A phrase on the harmless overflows so far; empty if there were none.
  std::string DescribeProbes() const;

 private:
  struct Round {
    Chain chain;  // The worst that reached a gradient, and that gradient.
    Shared<Value> gradient;
    OpContext reader;
    bool has_loss = false;
    bool has_finite = false;  // Some gradient had a finite element.
    bool scrubbed = false;
    bool unscaled = false;  // By the op that tells a scaler to skip.
    bool updated = false;
  };

  void Read(const Op& op);
  // `update` is GradScaler's op, if that is what ends it.
  std::optional<FindingRequest> EndRound(const Op* update);
  void CountProbe(int64_t step);

  Round round_;
  std::optional<FindingRequest> warning_;  // Of the first of the lost rounds.
  int lost_in_a_row_ = 0;
  int probes_in_a_row_ = 0;
  bool in_backward_ = false;
  bool scaler_ends_rounds_ = false;
  uint64_t probes_ = 0;  // Steps skipped only because the scale was too high.
  int64_t first_probe_ = 0;
  int64_t last_probe_ = 0;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_DAMAGE_BAD_GRADIENTS_H_
