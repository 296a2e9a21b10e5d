#ifndef NANHOUND_KERNELS_COPY_KERNEL_CUH_
#define NANHOUND_KERNELS_COPY_KERNEL_CUH_

#include <cstdint>

#include "kernels/cuda_block.cuh"
#include "kernels/cuda_params.h"

namespace nanhound::cuda {

// `from` is aligned to a Piece.
template <typename Piece>
__device__ __forceinline__ uint4 LoadVector(const char* from) {
  const auto* pieces = reinterpret_cast<const Piece*>(from);
  if constexpr (sizeof(Piece) == kVectorBytes) {
    return *pieces;
  } else {
    constexpr int kPerWord = sizeof(uint32_t) / sizeof(Piece);
    uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < 4 * kPerWord; ++i) {
      words[i / kPerWord] |= uint32_t{pieces[i]}
                             << (i % kPerWord * 8 * sizeof(Piece));
    }
    return {words[0], words[1], words[2], words[3]};
  }
}

// Stores are always whole vectors. Narrow loads cost little, since all but the
// first of a vector hit the cache.
template <typename Piece>
__device__ __forceinline__ void CopyVectors(char* to, const char* from,
                                            uint64_t vectors, Share share) {
  for (uint64_t first = uint64_t{share.block} * kTileVectors + threadIdx.x;
       first < vectors; first += uint64_t{share.blocks} * kTileVectors) {
    uint4 loaded[kVectorsPerThread];
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) {
      const uint64_t index = first + i * kThreads;
      loaded[i] = index < vectors
                      ? LoadVector<Piece>(from + index * kVectorBytes)
                      : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) {
      const uint64_t index = first + i * kThreads;
      if (index < vectors) reinterpret_cast<uint4*>(to)[index] = loaded[i];
    }
  }
}

template <typename Params>
__device__ __forceinline__ void Copy(const Params& params) {
  const Share share = FindShare(params);
  const CopyWork& work = params.items[share.item];
  const Split split(work.to, work.bytes);
  char* to = work.to + split.head_bytes;
  const char* from = work.from + split.head_bytes;
  const auto address = reinterpret_cast<uintptr_t>(from);
  if (address % sizeof(uint4) == 0) {
    CopyVectors<uint4>(to, from, split.vectors, share);
  } else if (address % sizeof(uint32_t) == 0) {
    CopyVectors<uint32_t>(to, from, split.vectors, share);
  } else if (address % sizeof(uint16_t) == 0) {
    CopyVectors<uint16_t>(to, from, split.vectors, share);
  } else {
    CopyVectors<uint8_t>(to, from, split.vectors, share);
  }
  if (share.block != 0) return;
  const uint64_t head = threadIdx.x;
  const uint64_t tail = split.tail_offset + threadIdx.x;
  if (head < split.head_bytes) work.to[head] = work.from[head];
  if (tail < work.bytes) work.to[tail] = work.from[tail];
}

}  // namespace nanhound::cuda

#endif  // NANHOUND_KERNELS_COPY_KERNEL_CUH_
