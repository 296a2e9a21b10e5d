#ifndef NANHOUND_KERNELS_CUDA_BATCH_H_
#define NANHOUND_KERNELS_CUDA_BATCH_H_

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/cuda_device.h"
#include "kernels/cuda_params.h"
#include "kernels/layout.h"
#include "kernels/scanner.h"

// The items of one launch, packed as its parameters. Blocks are shared out
// among them by size. `resident_blocks` is how many the device runs at once.
namespace nanhound::cuda {

class ScanBatch {
 public:
  // An empty batch has room for any layout.
  bool HasRoomFor(const ScanLayout& layout) const;
  void Add(const ScanLayout& layout);
  int size() const { return params_.count; }

  // Requires an item. Empties the batch.
  absl::Status Launch(Device& device, uint32_t resident_blocks, Slot slot,
                      CUstream stream);

 private:
  ManyScans params_ = {};
  uint64_t tiles_[kManyItems] = {};
  int dim_count_ = 0;
};

class CopyBatch {
 public:
  bool full() const { return params_.count == kManyItems; }
  void Add(const CopyItem& item);

  // Empties the batch. An empty one launches nothing.
  absl::Status Launch(Device& device, uint32_t resident_blocks,
                      CUstream stream);

 private:
  ManyCopies params_ = {};
  uint64_t tiles_[kManyItems] = {};
};

}  // namespace nanhound::cuda

#endif  // NANHOUND_KERNELS_CUDA_BATCH_H_
