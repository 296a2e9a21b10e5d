#ifndef NANHOUND_TRACER_PROVENANCE_TAINT_TRACKER_H_
#define NANHOUND_TRACER_PROVENANCE_TAINT_TRACKER_H_

#include <cstdint>
#include <memory>

#include "tracer/provenance/birth_ops.h"
#include "tracer/tape/taint.h"
#include "tracer/tape/tape.h"

namespace nanhound {

// The merged taint of what the op's outputs at `position` are computed from,
// `except` for one argument.
Taint TaintOfInputs(const Op& op, int position = -1,
                    std::optional<size_t> except = std::nullopt);

// Applies provenance to settled ops: gives each value its taint, and notes
// births and the places where they vanish. Guarded by the Tracer's lock.
class TaintTracker {
 public:
  explicit TaintTracker(BirthOpsStore* locker) : birth_ops_(locker) {}

  // For each op, in order.
  void Follow(const Shared<Op>& op);

  // The real chain that an op last wrote, which may be null.
  const Chain& latest() const { return latest_; }
  uint64_t constants() const { return constants_; }      // Infinite ones.
  bool scaler_in_use() const { return scaler_in_use_; }  // One of torch's.

 private:
  void JudgeInput(const Shared<Op>& op, size_t input);
  Chain BirthOutside(const Shared<Op>& op, size_t input, NonFiniteClass born);
  void JudgeOutput(const Shared<Op>& op, size_t output);
  void NoteVanishing(const Shared<Op>& op);
  std::shared_ptr<Birth> Register(Birth birth, const Shared<Op>& op);

  BirthOpsStore* const birth_ops_;
  uint64_t births_ = 0;
  uint64_t constants_ = 0;
  bool scaler_in_use_ = false;
  Chain latest_;
  uint64_t latest_sequence_ = 0;
  bool latest_was_read_ = false;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_PROVENANCE_TAINT_TRACKER_H_
