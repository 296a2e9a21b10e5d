#ifndef NANHOUND_KERNELS_CUDA_SLOTS_H_
#define NANHOUND_KERNELS_CUDA_SLOTS_H_

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/cuda_device.h"
#include "kernels/cuda_params.h"

// The memory through which kernels answer. Nothing here is thread-safe.
namespace nanhound::cuda {

// Hands out slots and takes them back. It allocates only when more launches are
// outstanding than ever before.
class SlotPool {
 public:
  // A slot, until destroyed. It must not outlive its pool.
  class Lease {
   public:
    Lease(SlotPool& pool, Slot slot) : pool_(&pool), slot_(slot) {}
    Lease(Lease&& other) noexcept
        : pool_(std::exchange(other.pool_, nullptr)), slot_(other.slot_) {}
    ~Lease();

    const Slot& slot() const { return slot_; }

    // The kernel has answered, and will touch the slot no more.
    bool Ready() const;

    // Call this if no kernel was launched with the slot after all.
    void Cancel() { slot_.mailbox->ready = 1; }

   private:
    SlotPool* pool_;
    Slot slot_;
  };

  explicit SlotPool(Device& device) : device_(device) {}
  SlotPool(const SlotPool&) = delete;
  SlotPool& operator=(const SlotPool&) = delete;
  ~SlotPool();

  absl::Status Grow();
  absl::StatusOr<Lease> Acquire();

 private:
  void ReclaimAbandoned();

  Device& device_;
  std::vector<Slot> free_;
  std::vector<Slot> abandoned_;  // Given back before their kernels had run.
};

// The host's side of KeptIndices.
class IndexKeeper {
 public:
  // Where Collect() puts the indices of one generation.
  using Parcel = std::shared_ptr<std::vector<int64_t>>;

  absl::Status Allocate(Device& device);

  // Enrols a launch in the current generation.
  Parcel Enrol(IndexParams& params);

  // If a kernel has kept its indices, takes them and starts a new generation.
  void Collect();

 private:
  KeptIndices* kept_ = nullptr;
  uint64_t* claimed_generation_ = nullptr;
  uint64_t generation_ = 1;
  Parcel parcel_ = std::make_shared<std::vector<int64_t>>();
};

}  // namespace nanhound::cuda

#endif  // NANHOUND_KERNELS_CUDA_SLOTS_H_
