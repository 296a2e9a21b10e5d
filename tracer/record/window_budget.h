#ifndef NANHOUND_TRACER_RECORD_WINDOW_BUDGET_H_
#define NANHOUND_TRACER_RECORD_WINDOW_BUDGET_H_

#include <cstdint>
#include <optional>

#include "tracer/base/device_memory.h"

namespace nanhound {

// How many bytes the window may hold on one device. Not thread-safe.
//
// By default that is a tenth of the device. A block that the window frees late
// leaves a hole among the program's own, which no larger tensor can use, so
// giving the window back does not undo its cost. It therefore takes no more
// than a quarter of what the program will leave free at its peak.
//
// While the optimizer runs, the window may also borrow what the activations
// took: that adds nothing to the peak, and without it the host would wait for
// the device at each large in-place op.
class WindowBudget {
 public:
  // `wanted` replaces the default, and rules out borrowing. `held` is the part
  // of `memory.used` that only the window keeps alive.
  void Update(const DeviceMemory& memory, int64_t held,
              std::optional<int64_t> wanted, bool in_optimizer);
  void EndStep();

  // 0 before the first Update().
  int64_t bytes() const { return base_ + borrowed_; }
  int64_t base() const { return base_; }
  // Whether the program's own needs keep it below what was wanted.
  bool squeezed() const { return squeezed_; }

 private:
  int64_t base_ = 0;
  int64_t borrowed_ = 0;
  bool squeezed_ = false;
  int64_t peak_ = 0;  // Of `own_`, in this step.
  int64_t own_ = 0;   // The program's own memory, as last seen.
  std::optional<int64_t> before_optimizer_;  // `own_`, in this step.
  int64_t expected_peak_ = 0;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_RECORD_WINDOW_BUDGET_H_
