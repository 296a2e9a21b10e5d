// A trace may be damaged, and LibTorch reads wherever sizes and strides point.
// So a slice is checked whole before anything is allocated for it.
#ifndef NANHOUND_REPLAY_SLICE_CHECK_H_
#define NANHOUND_REPLAY_SLICE_CHECK_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "proto/trace.pb.h"

namespace nanhound::replay {

inline constexpr int kMaxSinks = 1000;
inline constexpr int kMaxDimensions = 64;
inline constexpr int64_t kMaxElements = int64_t{1} << 34;
inline constexpr int64_t kMaxStorageBytes = int64_t{1} << 40;

// The part of a storage that the slice touches. Only this is allocated, so a
// batch that is a view of a whole data set costs no more than the batch.
struct Extent {
  // In bytes. `begin` is a multiple of a page, so that tensors keep their
  // recorded alignment, by which libraries choose their kernels.
  int64_t begin = 0;
  int64_t end = 0;
  int first_op = -1;  // -1 if no op uses it.
  int last_op = -1;
  std::string dtype;  // Empty if it is viewed as several.
};

struct SliceLayout {
  std::vector<Extent> storages;
  int64_t peak_bytes = 0;  // The most that is in use at once.
};

using BlobSizes = absl::FunctionRef<absl::StatusOr<uint64_t>(uint64_t blob)>;

// Checks a slice that may be hostile. If it passes, every index in it is in
// range, every tensor lies inside its storage, every blob has its tensor's size
// and no op is one that RefusalToRun() names. Time and memory are linear in the
// size of the message.
absl::StatusOr<SliceLayout> CheckSlice(const pb::Slice& slice,
                                       BlobSizes blob_sizes);

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_SLICE_CHECK_H_
