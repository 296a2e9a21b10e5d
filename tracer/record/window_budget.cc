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
  own_ = memory.used - held;
  if (in_optimizer && !before_optimizer_) before_optimizer_ = own_;
  peak_ = std::max(peak_, own_);
  // An allocator cannot fill a device to the last byte.
  const int64_t spare_at_peak = memory.spare + memory.used -
                                std::max(peak_, expected_peak_) -
                                memory.total / 16;
  const int64_t affordable = std::max(spare_at_peak / 4, kLeastSqueezedBudget);
  const int64_t full = std::max<int64_t>(wanted.value_or(memory.total / 10), 1);
  base_ = std::min(full, affordable);
  squeezed_ = affordable < full;
  borrowed_ = in_optimizer && !wanted
                  ? std::min(peak_ - own_, kMaxBorrowedPerBase * base_)
                  : 0;
}

void WindowBudget::EndStep() {
  // What an optimizer allocates in its first step stays, under the next peak.
  const int64_t state = own_ - before_optimizer_.value_or(own_);
  expected_peak_ = std::exchange(peak_, 0) + std::max<int64_t>(state, 0);
  before_optimizer_.reset();
}

}  // namespace nanhound
