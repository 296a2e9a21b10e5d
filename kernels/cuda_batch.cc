#include "kernels/cuda_batch.h"

#include <algorithm>
#include <numeric>

namespace nanhound::cuda {
namespace {

static_assert(kManyDims >= kMaxLayoutDims);

// A block should live long enough to repay its start and its end. Beyond that,
// more waves of blocks even out multiprocessors that other kernels keep busy.
constexpr uint64_t kTilesPerWave = 16;
constexpr uint64_t kMaxWaves = 4;

// A tile is what a block reads in one go.
uint64_t TilesFor(uint64_t amount, uint64_t per_tile) {
  return (amount + per_tile - 1) / per_tile;
}

// Sets each item's first block, and returns the number of blocks.
template <typename Work>
uint32_t ShareBlocks(Work* items, const uint64_t* tiles, int count,
                     uint64_t resident) {
  const uint64_t total = std::accumulate(tiles, tiles + count, uint64_t{0});
  const uint64_t budget =
      resident *
      std::clamp<uint64_t>(total / (resident * kTilesPerWave), 1, kMaxWaves);
  uint32_t blocks = 0;
  for (int i = 0; i < count; ++i) {
    items[i].first_block = blocks;
    // Rounding up would leave a few long blocks for a wave of their own.
    blocks += std::max<uint64_t>(
        total <= budget ? tiles[i] : tiles[i] * budget / total, 1);
  }
  return blocks;
}

uint8_t MaxMisalignment(const ScanLayout& layout) {
  uint64_t step = kVectorBytes;
  for (const Dim& dim : layout.rows) step = std::gcd(step, dim.stride);
  return kVectorBytes - step + reinterpret_cast<uintptr_t>(layout.data) % step;
}

}  // namespace

bool ScanBatch::HasRoomFor(const ScanLayout& layout) const {
  return params_.count < kManyItems &&
         dim_count_ + layout.rows.size() <= kManyDims;
}

void ScanBatch::Add(const ScanLayout& layout) {
  const int index = params_.count++;
  params_.sums_squares |= layout.rule.wants_squares;
  ScanWork& work = params_.items[index];
  work = {.data = layout.data,
          .row_bytes = static_cast<uint64_t>(layout.row_elements) *
                       ElementBytes(layout.rule.format),
          .format = layout.rule.format,
          .first_dim = static_cast<uint8_t>(dim_count_),
          .rank = static_cast<uint8_t>(layout.rows.size())};
  if (layout.rows.empty()) {
    tiles_[index] = TilesFor(work.row_bytes, kTileVectors * kVectorBytes);
    return;
  }
  work.max_misalignment = MaxMisalignment(layout);
  uint64_t vectors = work.VectorsPerRow();
  for (const Dim& dim : layout.rows) {
    params_.dims[dim_count_++] = {static_cast<uint64_t>(dim.size),
                                  static_cast<uint64_t>(dim.stride)};
    vectors *= dim.size;
  }
  tiles_[index] = TilesFor(vectors, kThreads);
}

absl::Status ScanBatch::Launch(Device& device, uint32_t resident_blocks,
                               Slot slot, CUstream stream) {
  const uint32_t blocks =
      ShareBlocks(params_.items, tiles_, params_.count, resident_blocks);
  absl::Status status;
  if (params_.count <= kFewItems && dim_count_ <= kFewDims) {
    FewScans few = {.slot = slot,
                    .count = params_.count,
                    .sums_squares = params_.sums_squares};
    std::copy_n(params_.items, params_.count, few.items);
    std::copy_n(params_.dims, dim_count_, few.dims);
    status = device.Launch(kFewScans, blocks, &few, stream);
  } else {
    params_.slot = slot;
    status = device.Launch(kManyScans, blocks, &params_, stream);
  }
  params_.count = 0;
  params_.sums_squares = false;
  dim_count_ = 0;
  return status;
}

void CopyBatch::Add(const CopyItem& item) {
  if (item.bytes == 0) return;
  tiles_[params_.count] = TilesFor(item.bytes, kTileVectors * kVectorBytes);
  params_.items[params_.count++] = {.to = static_cast<char*>(item.to),
                                    .from = static_cast<const char*>(item.from),
                                    .bytes = item.bytes};
}

absl::Status CopyBatch::Launch(Device& device, uint32_t resident_blocks,
                               CUstream stream) {
  if (params_.count == 0) return absl::OkStatus();
  const uint32_t blocks =
      ShareBlocks(params_.items, tiles_, params_.count, resident_blocks);
  absl::Status status;
  if (params_.count <= kFewItems) {
    FewCopies few = {.count = params_.count};
    std::copy_n(params_.items, params_.count, few.items);
    status = device.Launch(kFewCopies, blocks, &few, stream);
  } else {
    status = device.Launch(kManyCopies, blocks, &params_, stream);
  }
  params_.count = 0;
  return status;
}

}  // namespace nanhound::cuda
