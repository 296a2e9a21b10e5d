#include "tracer/window.h"

#include <algorithm>
#include <utility>

namespace nanhound {
namespace {

constexpr size_t kMostOpenOps = 256;
constexpr size_t kMostFlushedOps = 8192;
constexpr size_t kMostSettledOps = 4096;
constexpr int64_t kLargestHostBudget = int64_t{1} << 30;
constexpr int64_t kLeastSqueezedBudget = 4 << 20;

}  // namespace

Window::Window(std::optional<int64_t> budget, Ledgers* ledgers,
               Verdicts* verdicts, Listener* listener, Coverage* coverage)
    : wanted_budget_(budget),
      ledgers_(ledgers),
      verdicts_(verdicts),
      listener_(listener),
      coverage_(coverage) {}

void Window::Append(std::shared_ptr<Op> op) {
  const c10::Device device =
      op->outputs.empty() ? c10::kCPU : op->outputs.front().device;
  const Account& account = AccountOf(device);
  coverage_->written_bytes += op->written_bytes;
  const bool grew = op->written_bytes > 0;
  verdicts_->Add(std::move(op));
  EvictSpent();

  if (verdicts_->open_ops() >= kMostOpenOps) {
    verdicts_->FlushSome(/*must=*/true);
  } else if (grew && verdicts_->open_bytes() > account.budget / 3 &&
             account.unswept > account.budget / 8) {
    verdicts_->FlushSome(/*must=*/verdicts_->open_bytes() > account.budget * 2);
  }
  Poll();
  while (verdicts_->flushed_ops() > kMostFlushedOps &&
         verdicts_->health().ok()) {
    verdicts_->WaitForOldest();
    Poll();
  }
  for (const c10::Device used : devices_) {
    const Account& held = accounts_[SlotOf(used)];
    if (held.unswept > held.budget / 8) Sweep(used, held.budget / 8);
  }
}

Window::Account& Window::AccountOf(c10::Device device) {
  Account& account = accounts_[SlotOf(device)];
  if (account.budget == 0) {
    account.budget = BudgetFor(device, 0);
    devices_.push_back(device);
  }
  return account;
}

void Window::Poll() {
  while (std::shared_ptr<Op> op = verdicts_->PopSettled()) {
    Settle(std::move(op));
  }
}

void Window::Settle(std::shared_ptr<Op> op) {
  listener_->OnSettled(op);
  step_ = op->context.step;
  if (settled_.size() >= 2 * kMostSettledOps) EvictOldest();
  settled_bytes_ += op->written_bytes;
  settled_.push_back(std::move(op));
}

void Window::Drain() {
  if (!verdicts_->health().ok()) return;
  verdicts_->FlushAll();
  for (Poll(); !verdicts_->ops().empty() && verdicts_->health().ok(); Poll()) {
    verdicts_->WaitForOldest();
  }
}

bool Window::Release() {
  bool held = !verdicts_->ops().empty() || !settled_.empty();
  Drain();
  if (!verdicts_->health().ok()) return false;
  while (!settled_.empty()) EvictOldest();
  while (listener_->ReleaseSome()) held = true;
  return held;
}

int64_t Window::MakeRoom(c10::Device device, int64_t bytes) {
  Account& account = AccountOf(device);
  if (account.unswept + bytes <= account.budget / 8) {
    account.unswept += bytes;
    return bytes;
  }
  Sweep(device, std::min(bytes, account.budget));
  const int64_t room = std::clamp<int64_t>(
      account.budget - (*ledgers_)[SlotOf(device)].extra_bytes(), 0, bytes);
  account.unswept = room;
  return room;
}

void Window::Sweep(c10::Device device, int64_t room) {
  Account& account = accounts_[SlotOf(device)];
  Ledger& ledger = (*ledgers_)[SlotOf(device)];
  ledger.Recount();
  account.unswept = 0;
  account.budget = BudgetFor(device, ledger.extra_bytes());
  coverage_->peak_window_bytes =
      std::max<uint64_t>(coverage_->peak_window_bytes, ledger.extra_bytes());
  while (ledger.extra_bytes() > std::max<int64_t>(account.budget - room, 0) &&
         verdicts_->health().ok()) {
    // Some settled ops are spared at first, or a birth would find no ancestors.
    if (!settled_.empty() &&
        (settled_bytes_ > account.budget / 8 || verdicts_->ops().empty())) {
      EvictOldest();
    } else if (verdicts_->flushed_ops() > 0) {
      verdicts_->WaitForOldest();
      Poll();
    } else if (verdicts_->open_ops() > 0) {
      verdicts_->FlushSome(/*must=*/true);
      Poll();
    } else if (ledger.extra_bytes() <= account.budget / 2 ||
               !listener_->ReleaseSome()) {
      break;
    }
  }
}

int64_t Window::BudgetFor(c10::Device device, int64_t held) {
  const DeviceMemory memory = MemoryOf(device);
  const int64_t tenth = device.is_cpu()
                            ? std::min(memory.total / 10, kLargestHostBudget)
                            : memory.total / 10;
  const int64_t wanted = std::max<int64_t>(wanted_budget_.value_or(tenth), 1);
  const int64_t affordable =
      std::max((memory.spare + held) / 2, kLeastSqueezedBudget);
  if (affordable >= wanted) return wanted;
  coverage_->Miss("times the window shrank to leave the program its memory",
                  "the run was slower, and slices may be shorter");
  return affordable;
}

void Window::EvictSpent() {
  // One op leaves as one arrives, so the allocators hand out memory that is
  // still in the cache. Freeing a whole step at once costs far more.
  const auto is_older_than = [&](int64_t step) {
    return !settled_.empty() && settled_.front()->context.step < step;
  };
  if (settled_.size() < kMostSettledOps && !is_older_than(step_)) return;
  EvictOldest();
  if (is_older_than(step_ - 1)) EvictOldest();
}

void Window::EvictOldest() {
  settled_bytes_ -= settled_.front()->written_bytes;
  settled_.pop_front();
}

}  // namespace nanhound
