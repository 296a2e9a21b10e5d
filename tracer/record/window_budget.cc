#include "tracer/record/window_budget.h"

#include <algorithm>
#include <utility>

namespace nanhound {
namespace {

constexpr int64_t kLeastSqueezedBudget = 4 << 20;
// Borrowed memory fragments the allocator's pool, so there is a limit to it.
constexpr int64_t kMaxBorrowedPerBase = 2;

}  // namespace

void WindowBudget::Update(const DeviceMemory& memory, int64_t held,
                          std::optional<int64_t> wanted, bool in_optimizer) {
  const int64_t own = memory.used - held;
  peak_ = std::max(peak_, own);
  const int64_t spare_at_peak =
      memory.spare + memory.used - std::max(peak_, last_peak_);
  const int64_t affordable = std::max(spare_at_peak / 2, kLeastSqueezedBudget);
  const int64_t full = std::max<int64_t>(wanted.value_or(memory.total / 10), 1);
  base_ = std::min(full, affordable);
  squeezed_ = affordable < full;
  borrowed_ = in_optimizer && !wanted
                  ? std::min(peak_ - own, kMaxBorrowedPerBase * base_)
                  : 0;
}

void WindowBudget::EndStep() { last_peak_ = std::exchange(peak_, 0); }

}  // namespace nanhound
