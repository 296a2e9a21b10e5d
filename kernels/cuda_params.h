#ifndef NANHOUND_KERNELS_CUDA_PARAMS_H_
#define NANHOUND_KERNELS_CUDA_PARAMS_H_

#include <cstdint>

#include "kernels/encoding.h"
#include "kernels/format.h"

// The kernels and their parameters. All of a launch's work is described in its
// parameters, so a launch needs no copy to the device. nvcc reads this file.
namespace nanhound::cuda {

inline constexpr int kThreads = 256;  // In a block.
inline constexpr int kVectorBytes = 16;
// A thread has this many loads in flight, which hides the memory's latency.
inline constexpr int kVectorsPerThread = 4;
inline constexpr int kTileVectors = kThreads * kVectorsPerThread;

// Parameters are limited to 4 KiB. A launch costs more the larger they are, so
// there is a second kernel for the common call with few items.
inline constexpr int kManyItems = 120;
inline constexpr int kManyDims = 64;
inline constexpr int kFewItems = 8;
inline constexpr int kFewDims = 8;

struct Extent {
  uint64_t size;
  uint64_t stride;
};

// ---------------------------------------------------------------- Answers

// Device memory in which one launch accumulates. All 0 between launches.
struct Scratch {
  uint32_t finished_blocks;
  uint64_t first_bad_complement;  // ~position, so that the largest is first.
  Tally tallies[kManyItems];
};

struct IndexVerdict {
  int64_t value;
  int64_t position;
  bool found;
  bool kept;  // This launch filled the KeptIndices.
};

// Pinned host memory in which one launch answers.
struct alignas(64) Mailbox {
  uint32_t ready;  // Written last.
  IndexVerdict verdict;
  Tally tallies[kManyItems];
};

struct Slot {
  Scratch* scratch;
  Mailbox* mailbox;
};

// ---------------------------------------------------------------- Scan

// Rows of adjacent elements. With a rank of 0 there is one.
struct ScanWork {
  const char* data;
  uint64_t row_bytes;
  uint32_t first_block;
  Format format;
  uint8_t first_dim;  // Its rows are `rank` of ScanParams::dims, from here.
  uint8_t rank;
  // The furthest that a row can start past a multiple of kVectorBytes.
  uint8_t max_misalignment;

  // The aligned vectors that cover any one row.
  NANHOUND_INLINE uint64_t VectorsPerRow() const {
    return (max_misalignment + row_bytes + kVectorBytes - 1) / kVectorBytes;
  }
};

template <int kItems, int kDims>
struct ScanParams {
  Slot slot;
  int count;
  bool sums_squares;
  ScanWork items[kItems];
  Extent dims[kDims];  // Strides are in bytes.
};

using FewScans = ScanParams<kFewItems, kFewDims>;
using ManyScans = ScanParams<kManyItems, kManyDims>;

// ---------------------------------------------------------------- Copy

struct CopyWork {
  char* to;
  const char* from;
  uint64_t bytes;
  uint32_t first_block;
};

template <int kItems>
struct CopyParams {
  int count;
  CopyWork items[kItems];
};

using FewCopies = CopyParams<kFewItems>;
using ManyCopies = CopyParams<kManyItems>;

struct GatherParams {
  void* to;
  const void* from;
  const int64_t* rows;
  uint64_t row_vectors;
  uint64_t vectors;  // In all.
};

// ---------------------------------------------------------------- Indices

// Pinned host memory that all index checks share. Of the failing checks of one
// generation, the first fills it. The host starts the next generation once it
// has taken the contents.
struct KeptIndices {
  static constexpr uint64_t kCapacity = 1 << 16;

  uint64_t generation;  // Written last.
  uint64_t count;
  int64_t values[kCapacity];
};

struct IndexParams {
  Slot slot;
  KeptIndices* kept;
  uint64_t* claimed_generation;  // In device memory.
  uint64_t generation;
  const void* data;
  uint64_t count;
  int64_t low;
  int64_t high;
  int64_t ignored;
  bool has_ignored;
  bool is_int64;
  int rank;
  Extent dims[kManyDims];  // Strides are in elements.
};

static_assert(sizeof(ManyScans) <= 4096 && sizeof(ManyCopies) <= 4096);

// Each kernel has one parameter, of the type that it is named for, and takes
// blocks of kThreads. Items are in the order of their blocks, from block 0.
enum Kernel {
  kFewScans,
  kManyScans,
  kFewCopies,
  kManyCopies,
  kIndexCheck,
  kRowCopy
};

// By Kernel, as cuda_kernels.cu defines them.
inline constexpr const char* kKernelNames[] = {
    "nanhound_scan_few",  "nanhound_scan_many",     "nanhound_copy_few",
    "nanhound_copy_many", "nanhound_check_indices", "nanhound_copy_rows"};

}  // namespace nanhound::cuda

#endif  // NANHOUND_KERNELS_CUDA_PARAMS_H_
