#ifndef NANHOUND_KERNELS_LAYOUT_H_
#define NANHOUND_KERNELS_LAYOUT_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "kernels/encoding.h"
#include "kernels/scanner.h"

// Items, checked and reduced to the form that both scanners walk.
namespace nanhound {

// No more dimensions of size 2 or over fit in a 64-bit element count.
inline constexpr int kMaxLayoutDims = 64;

// The most indices that a BadIndex keeps.
inline constexpr int64_t kMaxKeptIndices = 1 << 16;

int ElementBytes(Format format);

// How a tally of the distinct elements of an item becomes its census.
struct CensusRule {
  Census Apply(const Tally& tally) const;

  Format format = Format::kFloat32;
  uint64_t elements = 0;  // Those that are read.
  uint64_t repeats = 1;   // How often dimensions of stride 0 show each.
  bool wants_squares = false;
};

// An item as rows of adjacent elements, in memory order.
struct ScanLayout {
  const char* data = nullptr;
  int64_t row_elements = 0;
  Dims rows;  // Strides are in bytes. None if the item is dense or empty.
  CensusRule rule;
};

absl::StatusOr<ScanLayout> LayOut(const ScanItem& item);

// Indices keep their order, so only neighbouring dimensions merge.
struct IndexLayout {
  int64_t count = 0;
  Dims dims;  // Strides are in elements.
};

absl::StatusOr<IndexLayout> LayOut(const IndexItem& item);

}  // namespace nanhound

#endif  // NANHOUND_KERNELS_LAYOUT_H_
