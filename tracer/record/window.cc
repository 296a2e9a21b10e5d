#include "tracer/record/window.h"

#include <algorithm>
#include <utility>

#include "tracer/tape/storage_version.h"

namespace nanhound {
namespace {

constexpr size_t kMaxOpenOps = 256;
constexpr size_t kMaxFlushedOps = 8192;
constexpr size_t kMaxSettledOps = 4096;
constexpr size_t kMaxSettledInferenceOps = 128;
constexpr size_t kMaxOpenInferenceOps = 96;
// An allocator gains nothing from so little, whatever the budget.
constexpr int64_t kLeastEvidenceBytes = 512;

// For a flush. The sooner a scan is queued, the further the host is ahead of
// the device when the window fills and it has to wait for that scan.
double CostWorthPaying(int64_t open_bytes, int64_t budget) {
  if (open_bytes > budget * 2) return ScanQueue::kAnyCost;
  return open_bytes > budget / 3 ? 0.1 : 0.02;
}

int64_t Weight(const Op& op) {
  return 1 + op.inputs.size() + op.outputs.size();
}

template <typename Visit>
void ForEachOperand(const Op& op, Visit&& visit) {
  for (const Operand& input : op.inputs) visit(input);
  for (const Operand& output : op.outputs) visit(output);
}

// An op is a step old when it is freed, so all its records have left the cache.
// Each of the next few is one pointer further on its way back in.
void PrefetchOldest(const std::deque<Shared<Op>>& ops) {
  if (ops.size() < 4) return;
  Prefetch(ops[3]);
  Prefetch(ops[2]->arguments);
  Prefetch(ops[2]->inputs);
  Prefetch(ops[2]->outputs);
  ForEachOperand(*ops[1], [](const Operand& operand) {
    Prefetch(operand.value);
    Prefetch(operand.version);
  });
  ForEachOperand(*ops[0], [](const Operand& operand) {
    if (operand.version) operand.version->PrefetchHoldings();
  });
}

}  // namespace

Window::Window(std::optional<int64_t> budget, Ledgers* ledgers,
               ScanQueue* scans, Listener* listener, Coverage* coverage)
    : wanted_budget_(budget),
      ledgers_(ledgers),
      scans_(scans),
      listener_(listener),
      coverage_(coverage) {}

void Window::Append(Shared<Op> op) {
  const c10::Device device =
      op->outputs.empty() ? c10::kCPU : op->outputs.front().device;
  const Account& account = AccountOf(device);
  coverage_->written_bytes += op->written_bytes;
  const bool grew = op->written_bytes > 0;
  const int64_t weight = Weight(*op);
  scans_->Add(std::move(op));
  // Freeing a tensor of a dead context can abort the process.
  if (scans_->health().ok()) EvictSpent(weight);

  if (scans_->open_ops() >= (inference_ ? kMaxOpenInferenceOps : kMaxOpenOps)) {
    scans_->FlushSome(ScanQueue::kAnyCost);
  } else if (grew && account.unswept > account.between_sweeps()) {
    scans_->FlushSome(
        CostWorthPaying(scans_->open_bytes(), account.budget.bytes()));
  }
  Poll();
  while (scans_->flushed_ops() > kMaxFlushedOps && scans_->health().ok()) {
    scans_->WaitForOldest();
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
  while (Shared<Op> op = scans_->PopSettled()) {
    Settle(std::move(op));
  }
}

void Window::Settle(Shared<Op> op) {
  listener_->OnSettled(op);
  if (settled_.size() >= 2 * kMaxSettledOps) EvictOldest();
  settled_bytes_ += op->written_bytes;
  settled_.push_back(std::move(op));
}

void Window::Drain() {
  if (!scans_->health().ok()) return;
  scans_->FlushAll();
  for (Poll(); !scans_->ops().empty() && scans_->health().ok(); Poll()) {
    scans_->WaitForOldest();
  }
}

bool Window::Release() {
  bool held = !scans_->ops().empty() || !settled_.empty();
  Drain();
  if (!scans_->health().ok()) return false;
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
  MemoryLedger& ledger = (*ledgers_)[SlotOf(device)];
  account.largest_shared = ledger.Recount();
  account.unswept = 0;
  UpdateBudget(device);
  const int64_t budget = account.budget.bytes();
  // The program may drop any storage, and allocate as much again, before the
  // next sweep. That chance is no reason to give up a birth's evidence.
  const int64_t most_with_evidence =
      std::max({budget - room, budget / 2, kLeastEvidenceBytes});
  room = std::max(room,
                  std::min(account.largest_shared, account.budget.base() / 2));
  if (ledger.extra_bytes() > budget - room) listener_->ReleaseSpare();
  coverage_->peak_window_bytes =
      std::max<uint64_t>(coverage_->peak_window_bytes, ledger.extra_bytes());
  while (ledger.extra_bytes() > std::max<int64_t>(budget - room, 0) &&
         scans_->health().ok()) {
    // Some settled ops are spared at first, or a birth would find no ancestors.
    if (!settled_.empty() &&
        (settled_bytes_ > account.budget.base() / 8 || scans_->ops().empty())) {
      listener_->OnCrowdedOut(settled_.front());
      EvictOldest();
    } else if (scans_->flushed_ops() > 0) {
      scans_->WaitForOldest();
      Poll();
    } else if (scans_->open_ops() > 0) {
      scans_->FlushSome(ScanQueue::kAnyCost);
      Poll();
    } else if (ledger.extra_bytes() <= most_with_evidence ||
               !listener_->ReleaseSome()) {
      break;
    }
  }
}

void Window::UpdateBudget(c10::Device device) {
  WindowBudget& budget = accounts_[SlotOf(device)].budget;
  const DeviceMemory memory = MemoryOf(device);
  std::optional<int64_t> wanted = wanted_budget_;
  if (!wanted && frugal_ && device.is_cuda())
    wanted = memory.total * kFrugalShare;
  budget.Update(memory, (*ledgers_)[SlotOf(device)].extra_bytes(), wanted,
                in_optimizer_);
  if (budget.squeezed()) {
    coverage_->Miss(Gap::kWindowShrank);
  }
}

void Window::SetFrugal(bool frugal) {
  if (std::exchange(frugal_, frugal) == frugal) return;
  for (const c10::Device device : devices_) UpdateBudget(device);
}

void Window::SweepIfLarge() {
  // The program may have dropped a tensor as large as the budget since.
  for (const c10::Device device : devices_) {
    const Account& account = accounts_[SlotOf(device)];
    if (device.is_cuda() && account.largest_shared > account.between_sweeps()) {
      Sweep(device, account.between_sweeps());
    }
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

void Window::EvictSpent(int64_t weight) {
  // As much leaves as arrives, and one op more. In a loop, that frees the very
  // blocks that the next op needs, and they are still in the cache. Freeing a
  // whole step at once is slower.
  // A step with a chain stays until the next one is being judged.
  const bool lingers = listener_->HoldsSome() && !settled_.empty();
  const int64_t step =
      (lingers ? settled_.back() : scans_->ops().front())->context.step;
  const auto is_older_than = [&](int64_t limit) {
    return !settled_.empty() && settled_.front()->context.step < limit;
  };
  const size_t most = inference_ ? kMaxSettledInferenceOps : kMaxSettledOps;
  const bool behind = is_older_than(step - 1) || settled_.size() > 2 * most;
  weight_to_evict_ += behind ? 2 * weight : weight;
  while (weight_to_evict_ >= 0 &&
         (settled_.size() >= most || is_older_than(step))) {
    weight_to_evict_ -= Weight(*settled_.front());
    EvictOldest();
  }
  weight_to_evict_ = std::min<int64_t>(weight_to_evict_, 0);
}

void Window::EvictOldest() {
  settled_bytes_ -= settled_.front()->written_bytes;
  listener_->OnEvicted(settled_.front());
  settled_.pop_front();
  PrefetchOldest(settled_);
}

}  // namespace nanhound
