// A rerun costs about two steps, and a run that has gone wrong fails every
// check from then on. This decides which failures are worth looking into, and
// for how long the tracer then stays on. Not thread-safe.
#ifndef NANHOUND_TRACER_WATCH_FAILURE_POLICY_H_
#define NANHOUND_TRACER_WATCH_FAILURE_POLICY_H_

#include <cstdint>
#include <optional>

#include "absl/container/flat_hash_set.h"
#include "tracer/step_log/step_checks.h"

namespace nanhound {

// Whether the failure is an incident wherever the value came from. The others
// may be a mask, or GradScaler's probing.
bool IsSurelyDamage(const FailedCheck& check);

class FailurePolicy {
 public:
  // For a buffer, a weight, an output or a line's read that is non-finite and
  // has done no damage. It is passed over for as long as it holds the same
  // kinds of value.
  void NoteHarmless(const FailedCheck& check);
  bool IsHarmless(const FailedCheck& check) const;

  // A check has failed. If it was of the loss or of an optimizer's gradients,
  // the step is bad.
  void NoteFailure(bool bad_step);
  bool bad_step() const { return bad_step_; }
  // True if there may be a rerun, which is then paid for.
  bool TakeRerun(bool is_first_damage);
  // A sampled step needs no rerun, but what fails in it is followed alike.
  void NoteSampledStep();

  // For each verdict on an optimizer's weights. While some are spoilt, every
  // failure follows from that. They are good again after a step that says so.
  void NoteWeights(bool spoilt);
  bool weights_spoilt() const { return weights_spoilt_; }
  bool failed() const { return failed_; }

  // At the end of a step, or of a stretch of inference. True if the next is to
  // be traced, since a fault may take several steps to do its damage.
  bool EndStep();

 private:
  static constexpr double kMostRerunsInARow = 16;

  absl::flat_hash_set<uint64_t> harmless_;
  double reruns_left_ = kMostRerunsInARow;
  int steps_to_follow_ = 0;
  bool failed_ = false;
  bool bad_step_ = false;
  bool weights_spoilt_ = false;
  std::optional<bool> step_spoilt_weights_;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_WATCH_FAILURE_POLICY_H_
