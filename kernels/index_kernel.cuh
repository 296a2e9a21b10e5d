#ifndef NANHOUND_KERNELS_INDEX_KERNEL_CUH_
#define NANHOUND_KERNELS_INDEX_KERNEL_CUH_

#include <cstdint>

#include "kernels/cuda_block.cuh"
#include "kernels/cuda_params.h"

namespace nanhound::cuda {

__device__ __forceinline__ int64_t IndexAt(const IndexParams& params,
                                           uint64_t position) {
  const uint64_t offset = OffsetOf(position, params.dims, params.rank);
  return params.is_int64 ? static_cast<const int64_t*>(params.data)[offset]
                         : static_cast<const int32_t*>(params.data)[offset];
}

__device__ __forceinline__ void RecordFirstBad(const IndexParams& params) {
  for (uint64_t position = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
       position < params.count; position += uint64_t{gridDim.x} * kThreads) {
    const int64_t value = IndexAt(params, position);
    if (value >= params.low && value < params.high) continue;
    if (params.has_ignored && value == params.ignored) continue;
    atomicMax(AsWord(&params.slot.scratch->first_bad_complement), ~position);
    __threadfence();
    return;
  }
}

// One thread writes the verdict. True if this launch is to keep its indices.
__device__ __forceinline__ bool WriteVerdict(const IndexParams& params) {
  const uint64_t complement =
      atomicExch(AsWord(&params.slot.scratch->first_bad_complement), Word{0});
  IndexVerdict verdict = {};
  if (complement != 0) {
    verdict.found = true;
    verdict.position = ~complement;
    verdict.value = IndexAt(params, ~complement);
    verdict.kept = params.count <= KeptIndices::kCapacity &&
                   atomicMax(AsWord(params.claimed_generation),
                             params.generation) < params.generation;
  }
  params.slot.mailbox->verdict = verdict;
  return verdict.kept;
}

__device__ __forceinline__ void CheckIndices(const IndexParams& params) {
  RecordFirstBad(params);
  if (!FinishedLast(*params.slot.scratch)) return;
  const bool keep = threadIdx.x == 0 && WriteVerdict(params);
  if (__syncthreads_or(keep) != 0) {
    for (uint64_t i = threadIdx.x; i < params.count; i += kThreads) {
      params.kept->values[i] = IndexAt(params, i);
    }
    if (threadIdx.x == 0) params.kept->count = params.count;
    Publish(params.kept->generation, params.generation);
  }
  Publish(params.slot.mailbox->ready, 1U);
}

}  // namespace nanhound::cuda

#endif  // NANHOUND_KERNELS_INDEX_KERNEL_CUH_
