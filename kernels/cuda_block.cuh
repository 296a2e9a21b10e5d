#ifndef NANHOUND_KERNELS_CUDA_BLOCK_CUH_
#define NANHOUND_KERNELS_CUDA_BLOCK_CUH_

#include <cstdint>

#include "kernels/cuda_params.h"

// What the kernels share: finding a block's work, and handing over an answer.
namespace nanhound::cuda {

// The type that CUDA's 64-bit atomics and shuffles take.
using Word = unsigned long long;  // NOLINT(google-runtime-int)

__device__ __forceinline__ Word* AsWord(uint64_t* value) {
  return reinterpret_cast<Word*>(value);
}

// This block is number `block` of the `blocks` that work on item `item`.
struct Share {
  int item;
  uint32_t block;
  uint32_t blocks;
};

template <typename Params>
__device__ __forceinline__ Share FindShare(const Params& params) {
  int low = 0;
  int high = params.count;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    if (params.items[middle].first_block <= blockIdx.x) {
      low = middle;
    } else {
      high = middle;
    }
  }
  const uint32_t first = params.items[low].first_block;
  const uint32_t end =
      high < params.count ? params.items[high].first_block : gridDim.x;
  return {low, blockIdx.x - first, end - first};
}

// A range of bytes, split where its aligned vectors begin and end.
struct Split {
  __device__ __forceinline__ Split(const char* data, uint64_t bytes) {
    const uint64_t gap = (0 - reinterpret_cast<uintptr_t>(data)) % kVectorBytes;
    head_bytes = gap < bytes ? gap : bytes;
    vectors = (bytes - head_bytes) / kVectorBytes;
    tail_offset = head_bytes + vectors * kVectorBytes;
  }

  uint64_t head_bytes;
  uint64_t vectors;
  uint64_t tail_offset;
};

__device__ __forceinline__ uint64_t OffsetOf(uint64_t position,
                                             const Extent* dims, int rank) {
  if (rank == 0) return 0;
  uint64_t offset = 0;
#pragma unroll 1
  for (int d = rank - 1; d > 0; --d) {
    const uint64_t outer = position / dims[d].size;
    offset += (position - outer * dims[d].size) * dims[d].stride;
    position = outer;
  }
  return offset + position * dims[0].stride;
}

// Every thread calls this after its last write to `scratch`. True in the block
// that finishes last, which then sees the writes of all blocks.
__device__ __forceinline__ bool FinishedLast(Scratch& scratch) {
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    // Wraps to 0 at the last block, ready for the next launch.
    last = atomicInc(&scratch.finished_blocks, gridDim.x - 1) == gridDim.x - 1;
    if (last) __threadfence();
  }
  return __syncthreads_or(last) != 0;
}

// Every thread calls this. A host that sees `value` in `flag` also sees all
// that the block wrote before.
template <typename T>
__device__ __forceinline__ void Publish(T& flag, T value) {
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence_system();
    *static_cast<volatile T*>(&flag) = value;
  }
}

}  // namespace nanhound::cuda

#endif  // NANHOUND_KERNELS_CUDA_BLOCK_CUH_
