#include "kernels/cuda_slots.h"

#include <algorithm>
#include <atomic>

namespace nanhound::cuda {
namespace {

// About 2 MiB on each side, which is the least that the driver maps.
constexpr int kSlotsPerSlab = 512;

template <typename T>
T LoadPublished(T& flag) {
  return std::atomic_ref(flag).load(std::memory_order_acquire);
}

bool IsReady(const Slot& slot) {
  return LoadPublished(slot.mailbox->ready) != 0;
}

}  // namespace

SlotPool::Lease::~Lease() {
  if (pool_ == nullptr) return;
  (Ready() ? pool_->free_ : pool_->abandoned_).push_back(slot_);
}

bool SlotPool::Lease::Ready() const { return IsReady(slot_); }

SlotPool::~SlotPool() {
  // Waiting instead could hang behind a collective that never ends.
  if (!std::all_of(abandoned_.begin(), abandoned_.end(), IsReady)) {
    device_.LeakMemory();
  }
}

absl::Status SlotPool::Grow() {
  const absl::StatusOr<Device::Memory> slab = device_.Allocate(
      kSlotsPerSlab * sizeof(Mailbox), kSlotsPerSlab * sizeof(Scratch));
  if (!slab.ok()) return slab.status();
  for (int i = 0; i < kSlotsPerSlab; ++i) {
    free_.push_back({.scratch = static_cast<Scratch*>(slab->device) + i,
                     .mailbox = static_cast<Mailbox*>(slab->pinned) + i});
  }
  return absl::OkStatus();
}

void SlotPool::ReclaimAbandoned() {
  std::erase_if(abandoned_, [&](const Slot& slot) {
    if (!IsReady(slot)) return false;
    free_.push_back(slot);
    return true;
  });
}

absl::StatusOr<SlotPool::Lease> SlotPool::Acquire() {
  if (free_.empty()) ReclaimAbandoned();
  if (free_.empty()) {
    if (absl::Status status = Grow(); !status.ok()) return status;
  }
  const Slot slot = free_.back();
  free_.pop_back();
  slot.mailbox->ready = 0;
  return Lease(*this, slot);
}

absl::Status IndexKeeper::Allocate(Device& device) {
  const absl::StatusOr<Device::Memory> memory =
      device.Allocate(sizeof(KeptIndices), sizeof(uint64_t));
  if (!memory.ok()) return memory.status();
  kept_ = static_cast<KeptIndices*>(memory->pinned);
  claimed_generation_ = static_cast<uint64_t*>(memory->device);
  return absl::OkStatus();
}

IndexKeeper::Parcel IndexKeeper::Enrol(IndexParams& params) {
  Collect();
  params.kept = kept_;
  params.claimed_generation = claimed_generation_;
  params.generation = generation_;
  return parcel_;
}

void IndexKeeper::Collect() {
  if (LoadPublished(kept_->generation) != generation_) return;
  parcel_->assign(kept_->values, kept_->values + kept_->count);
  parcel_ = std::make_shared<std::vector<int64_t>>();
  ++generation_;
}

}  // namespace nanhound::cuda
