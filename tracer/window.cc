#include "tracer/window.h"

#include <algorithm>
#include <utility>

namespace nanhound {
namespace {

constexpr size_t kMostOpenOps = 256;
constexpr size_t kMostFlushedOps = 8192;
constexpr size_t kMostSettledOps = 4096;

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
  // Freeing a tensor of a dead context can abort the process.
  if (verdicts_->health().ok()) EvictSpent();

  if (verdicts_->open_ops() >= kMostOpenOps) {
    verdicts_->FlushSome(/*must=*/true);
  } else if (grew && verdicts_->open_bytes() > account.budget.bytes() / 3 &&
             account.unswept > account.between_sweeps()) {
    verdicts_->FlushSome(/*must=*/verdicts_->open_bytes() >
                         account.budget.bytes() * 2);
  }
  Poll();
  while (verdicts_->flushed_ops() > kMostFlushedOps &&
         verdicts_->health().ok()) {
    verdicts_->WaitForOldest();
    Poll();
  }
  for (const c10::Device used : devices_) {
    const Account& held = accounts_[SlotOf(used)];
    if (held.unswept > held.between_sweeps()) {
      Sweep(used, held.between_sweeps());
    }
  }
}

Window::Account& Window::AccountOf(c10::Device device) {
  Account& account = accounts_[SlotOf(device)];
  if (account.budget.bytes() == 0) {
    UpdateBudget(device);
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
  if (account.unswept + bytes <= account.between_sweeps()) {
    account.unswept += bytes;
    return bytes;
  }
  Sweep(device, bytes);
  const int64_t room = std::clamp<int64_t>(
      account.budget.bytes() - (*ledgers_)[SlotOf(device)].extra_bytes(), 0,
      bytes);
  account.unswept = room;
  return room;
}

void Window::Sweep(c10::Device device, int64_t room) {
  Account& account = accounts_[SlotOf(device)];
  Ledger& ledger = (*ledgers_)[SlotOf(device)];
  ledger.Recount();
  account.unswept = 0;
  UpdateBudget(device);
  const int64_t budget = account.budget.bytes();
  coverage_->peak_window_bytes =
      std::max<uint64_t>(coverage_->peak_window_bytes, ledger.extra_bytes());
  while (ledger.extra_bytes() > std::max<int64_t>(budget - room, 0) &&
         verdicts_->health().ok()) {
    // Some settled ops are spared at first, or a birth would find no ancestors.
    if (!settled_.empty() && (settled_bytes_ > account.budget.base() / 8 ||
                              verdicts_->ops().empty())) {
      EvictOldest();
    } else if (verdicts_->flushed_ops() > 0) {
      verdicts_->WaitForOldest();
      Poll();
    } else if (verdicts_->open_ops() > 0) {
      verdicts_->FlushSome(/*must=*/true);
      Poll();
    } else if (ledger.extra_bytes() <= budget / 2 ||
               !listener_->ReleaseSome()) {
      break;
    }
  }
}

void Window::UpdateBudget(c10::Device device) {
  Budget& budget = accounts_[SlotOf(device)].budget;
  budget.Update(MemoryOf(device), (*ledgers_)[SlotOf(device)].extra_bytes(),
                wanted_budget_, in_optimizer_);
  if (budget.squeezed()) {
    coverage_->Miss("times the window shrank to leave the program its memory",
                    "the run was slower, and slices may be shorter");
  }
}

void Window::SetPhase(pb::Phase phase) {
  const bool was_in_optimizer =
      std::exchange(in_optimizer_, phase == pb::OPTIMIZER);
  if (!was_in_optimizer || in_optimizer_) return;
  for (const c10::Device device : devices_) {
    const Account& account = accounts_[SlotOf(device)];
    if (account.budget.bytes() > account.budget.base()) {
      Sweep(device, account.between_sweeps());
    }
  }
}

void Window::EndStep() {
  SetPhase(pb::FORWARD);
  for (const c10::Device device : devices_) {
    accounts_[SlotOf(device)].budget.EndStep();
  }
}

void Window::EvictSpent() {
  // One op leaves as one arrives, so the allocators hand out memory that is
  // still in the cache. Freeing a whole step at once is slower.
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
