#ifndef NANHOUND_KERNELS_SCAN_KERNEL_CUH_
#define NANHOUND_KERNELS_SCAN_KERNEL_CUH_

#include <cstdint>

#include "kernels/cuda_block.cuh"
#include "kernels/cuda_params.h"
#include "kernels/encoding.h"

namespace nanhound::cuda {

constexpr int kWarpThreads = 32;
constexpr int kWarps = kThreads / kWarpThreads;
constexpr unsigned kWholeWarp = 0xFFFFFFFF;

// One thread's tally of the elements that it is given.
template <typename E>
class ThreadTally {
 public:
  using Bits = typename E::Bits;

  __device__ __forceinline__ explicit ThreadTally(bool sums_squares)
      : sums_squares_(sums_squares) {}

  __device__ __forceinline__ void AddElement(const char* data) {
    const Bits bits = *reinterpret_cast<const Bits*>(data);
    Counter<E, uint32_t> counter;
    counter.Add(bits);
    tally_.Merge(counter.tally());
    if (sums_squares_) squares_ += SquareOf<E>(bits);
  }

  // Zeros change no tally, so they can stand in for a vector that is not there.
  __device__ __forceinline__ void AddVector(const uint4& vector) {
    if constexpr (sizeof(Bits) == 8) {
      const uint64_t packs[] = {uint64_t{vector.y} << 32 | vector.x,
                                uint64_t{vector.w} << 32 | vector.z};
      AddPacks(packs);
    } else {
      const uint32_t packs[] = {vector.x, vector.y, vector.z, vector.w};
      AddPacks(packs);
    }
  }

  __device__ __forceinline__ Tally tally() const {
    return {tally_.nan, tally_.pos_inf, tally_.neg_inf, tally_.max_bits,
            squares_};
  }

 private:
  // A pack is a register's worth of elements.
  template <typename Pack, int kPacks>
  __device__ __forceinline__ void AddPacks(const Pack (&packs)[kPacks]) {
    constexpr int kBits = 8 * sizeof(Bits);
    constexpr int kLanes = sizeof(Pack) / sizeof(Bits);
    constexpr Pack kOnes = ~Pack{0} / static_cast<Bits>(~Pack{0});
    if (sizeof(Bits) > 1 && sums_squares_) {
#pragma unroll
      for (int i = 0; i < kPacks * kLanes; ++i) {
        squares_ += SquareOf<E>(
            static_cast<Bits>(packs[i / kLanes] >> (i % kLanes * kBits)));
      }
    }
    // Each lane is shifted to the top, where it decides the maximum.
    Pack top = 0;
    Pack negative_zeros = 0;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const Pack magnitudes = packs[i] & (kOnes * E::kMagnitudeMask);
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        top = Larger<Pack>(top, magnitudes << (lane * kBits));
      }
      if constexpr (E::kNegativeZeroIsNan) {
        // Adding the mask carries into the sign of every magnitude but 0.
        negative_zeros |= packs[i] & ~(magnitudes + kOnes * E::kMagnitudeMask) &
                          (kOnes * E::kSign);
      }
    }
    const Pack largest = top >> ((kLanes - 1) * kBits);
    if (largest <= E::kMaxFinite && negative_zeros == 0) {
      tally_.max_bits = Larger(static_cast<Pack>(tally_.max_bits), largest);
      return;
    }
    Counter<E, uint32_t> counter;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        counter.Add(static_cast<Bits>(packs[i] >> (lane * kBits)));
      }
    }
    tally_.Merge(counter.tally());
  }

  const bool sums_squares_;
  Tally tally_ = {};
  SumOf<E> squares_ = 0;
};

template <typename E>
__device__ __forceinline__ Tally ScanDense(const ScanWork& work, Share share,
                                           ThreadTally<E> thread) {
  const Split split(work.data, work.row_bytes);
  const auto* vectors =
      reinterpret_cast<const uint4*>(work.data + split.head_bytes);
  // From the end, which the kernel before has left in the cache, to the start,
  // which the next one reads first.
  const uint64_t tiles = (split.vectors + kTileVectors - 1) / kTileVectors;
  for (uint64_t tile = share.block; tile < tiles; tile += share.blocks) {
    const uint64_t first = (tiles - 1 - tile) * kTileVectors + threadIdx.x;
    uint4 loaded[kVectorsPerThread];
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) {
      const uint64_t index = first + i * kThreads;
      loaded[i] = index < split.vectors ? __ldg(vectors + index) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) thread.AddVector(loaded[i]);
  }
  if (share.block == 0) {
    const uint64_t offset = threadIdx.x * sizeof(typename E::Bits);
    if (offset < split.head_bytes) thread.AddElement(work.data + offset);
    if (split.tail_offset + offset < work.row_bytes) {
      thread.AddElement(work.data + split.tail_offset + offset);
    }
  }
  return thread.tally();
}

// A thread takes one aligned vector of one row at a time. Where the row starts
// or ends inside it, it reads only the row's own elements.
template <typename E>
__device__ __forceinline__ Tally ScanRows(const ScanWork& work,
                                          const Extent* dims, Share share,
                                          ThreadTally<E> thread) {
  const uint64_t per_row = work.VectorsPerRow();
  uint64_t vectors = per_row;
#pragma unroll 1
  for (int d = 0; d < work.rank; ++d) vectors *= dims[d].size;
  for (uint64_t index = uint64_t{share.block} * kThreads + threadIdx.x;
       index < vectors; index += uint64_t{share.blocks} * kThreads) {
    const uint64_t row = per_row == 1 ? index : index / per_row;
    const uintptr_t row_begin =
        reinterpret_cast<uintptr_t>(work.data) + OffsetOf(row, dims, work.rank);
    const uintptr_t row_end = row_begin + work.row_bytes;
    const uintptr_t vector =
        (row_begin / kVectorBytes + index - row * per_row) * kVectorBytes;
    const uintptr_t vector_end = vector + kVectorBytes;
    if (vector >= row_begin && vector_end <= row_end) {
      thread.AddVector(__ldg(reinterpret_cast<const uint4*>(vector)));
      continue;
    }
#pragma unroll 1
    for (uintptr_t at = Larger(vector, row_begin);
         at < vector_end && at < row_end; at += sizeof(typename E::Bits)) {
      thread.AddElement(reinterpret_cast<const char*>(at));
    }
  }
  return thread.tally();
}

__device__ __forceinline__ uint64_t FromLane(uint64_t value, int distance) {
  return __shfl_xor_sync(kWholeWarp, static_cast<Word>(value), distance);
}

// Adds the tallies of the block's threads to `total`, which other blocks share.
__device__ __forceinline__ void Accumulate(Tally tally, Tally& total) {
#pragma unroll
  for (int distance = kWarpThreads / 2; distance > 0; distance /= 2) {
    tally.Merge(
        {FromLane(tally.nan, distance), FromLane(tally.pos_inf, distance),
         FromLane(tally.neg_inf, distance), FromLane(tally.max_bits, distance),
         __shfl_xor_sync(kWholeWarp, tally.squares, distance)});
  }
  __shared__ Tally warps[kWarps];
  if (threadIdx.x % kWarpThreads == 0)
    warps[threadIdx.x / kWarpThreads] = tally;
  __syncthreads();
  if (threadIdx.x != 0) return;
#pragma unroll 1
  for (int warp = 1; warp < kWarps; ++warp) tally.Merge(warps[warp]);
  if (tally.nan != 0) atomicAdd(AsWord(&total.nan), tally.nan);
  if (tally.pos_inf != 0) atomicAdd(AsWord(&total.pos_inf), tally.pos_inf);
  if (tally.neg_inf != 0) atomicAdd(AsWord(&total.neg_inf), tally.neg_inf);
  atomicMax(AsWord(&total.max_bits), tally.max_bits);
  if (tally.squares != 0) atomicAdd(&total.squares, tally.squares);
}

// Word by word, so that a warp's writes cross the bus together.
__device__ __forceinline__ void MoveToHost(const Slot& slot, int count) {
  auto* from = reinterpret_cast<Word*>(slot.scratch->tallies);
  auto* to = reinterpret_cast<Word*>(slot.mailbox->tallies);
  const uint32_t words = count * (sizeof(Tally) / sizeof(Word));
  for (uint32_t i = threadIdx.x; i < words; i += kThreads) {
    to[i] = atomicExch(from + i, Word{0});
  }
}

template <typename Params>
__device__ __forceinline__ void Scan(const Params& params) {
  const Share share = FindShare(params);
  const ScanWork& work = params.items[share.item];
  const Extent* dims = params.dims + work.first_dim;
  const Tally tally = VisitEncoding(work.format, [&](auto encoding) {
    const ThreadTally<decltype(encoding)> thread(params.sums_squares);
    return work.rank == 0 ? ScanDense(work, share, thread)
                          : ScanRows(work, dims, share, thread);
  });
  Accumulate(tally, params.slot.scratch->tallies[share.item]);
  if (!FinishedLast(*params.slot.scratch)) return;
  MoveToHost(params.slot, params.count);
  Publish(params.slot.mailbox->ready, 1U);
}

}  // namespace nanhound::cuda

#endif  // NANHOUND_KERNELS_SCAN_KERNEL_CUH_
