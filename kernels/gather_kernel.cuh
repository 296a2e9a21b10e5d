#ifndef NANHOUND_KERNELS_GATHER_KERNEL_CUH_
#define NANHOUND_KERNELS_GATHER_KERNEL_CUH_

#include <cstdint>

#include "kernels/cuda_params.h"

namespace nanhound::cuda {

// A block takes tiles of the result, whatever rows those span. Torch gives each
// row a block of its own, which is slow for short rows.
__device__ __forceinline__ void GatherRows(const GatherParams& params) {
  auto* to = static_cast<uint4*>(params.to);
  const auto* from = static_cast<const uint4*>(params.from);
  for (uint64_t first = uint64_t{blockIdx.x} * kTileVectors + threadIdx.x;
       first < params.vectors; first += uint64_t{gridDim.x} * kTileVectors) {
    uint4 loaded[kVectorsPerThread];
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) {
      const uint64_t index = first + i * kThreads;
      const uint64_t row = index / params.row_vectors;
      loaded[i] = index < params.vectors
                      ? __ldg(from + params.rows[row] * params.row_vectors +
                              (index - row * params.row_vectors))
                      : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) {
      const uint64_t index = first + i * kThreads;
      if (index < params.vectors) to[index] = loaded[i];
    }
  }
}

}  // namespace nanhound::cuda

#endif  // NANHOUND_KERNELS_GATHER_KERNEL_CUH_
