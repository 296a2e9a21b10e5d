#include "tracer/tape/memory_ledger.h"

#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <exception>
#include <utility>

#include "tracer/base/device.h"
#include "tracer/tape/tensor_facts.h"

namespace nanhound {

int64_t MemoryLedger::Recount() {
  constexpr size_t kAhead = 6;
  int64_t largest_shared = 0;
  for (size_t i = 0; i < shared_.size();) {
    // Most have left the cache, and each takes two pointers to reach.
    if (i + 2 * kAhead < shared_.size()) {
      __builtin_prefetch(shared_[i + 2 * kAhead]);
      Prefetch(shared_[i + kAhead]->storage_.unsafeGetStorageImpl(),
               sizeof(c10::StorageImpl));
    }
    HeldStorage* held = shared_[i];
    const int64_t bytes = held->storage_.nbytes();
    if (HolderCount(*held->storage_.unsafeGetStorageImpl()) > 1) {
      largest_shared = std::max(largest_shared, bytes);
      ++i;
      continue;
    }
    held->counted_bytes_ = std::max<int64_t>(bytes, 1);
    extra_bytes_ += held->counted_bytes_;
    shared_[i] = shared_.back();
    shared_[i]->index_ = i;
    shared_.pop_back();
  }
  return largest_shared;
}

HeldStorage::HeldStorage(MemoryLedger* ledger, c10::Storage storage)
    : ledger_(ledger),
      storage_(std::move(storage)),
      index_(ledger->shared_.size()) {
  if (storage_) ledger_->shared_.push_back(this);
}

c10::Storage HeldStorage::Release() {
  if (!storage_) return {};
  if (counted_bytes_ > 0) {
    ledger_->extra_bytes_ -= counted_bytes_;
  } else {
    std::vector<HeldStorage*>& shared = ledger_->shared_;
    shared[index_] = shared.back();
    shared[index_]->index_ = index_;
    shared.pop_back();
  }
  return std::exchange(storage_, {});
}

Shared<Copy> Copy::Allocate(MemoryLedger* ledger, c10::Device device,
                            int64_t bytes) {
  try {
    const c10::DeviceGuard guard(device);
    return MakeShared<Copy>(ledger,
                            c10::Storage(c10::Storage::use_byte_size_t(), bytes,
                                         AllocatorOf(device)));
  } catch (const std::exception&) {
    return nullptr;
  }
}

Copy::Copy(MemoryLedger* ledger, c10::Storage storage)
    : ledger_(ledger), storage_(std::move(storage)) {
  ledger_->extra_bytes_ += storage_.nbytes();
}

Copy::~Copy() { ledger_->extra_bytes_ -= storage_.nbytes(); }

}  // namespace nanhound
