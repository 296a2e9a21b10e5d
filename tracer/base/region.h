#ifndef NANHOUND_TRACER_BASE_REGION_H_
#define NANHOUND_TRACER_BASE_REGION_H_

#include <algorithm>
#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "kernels/scanner.h"

namespace nanhound {

// A range of bytes in a storage.
struct Extent {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t bytes() const { return end - begin; }
  bool Overlaps(const Extent& other) const {
    return begin < other.end && other.begin < end;
  }
  bool Contains(const Extent& other) const {
    return begin <= other.begin && other.end <= end;
  }
  // The least that contains both.
  Extent Hull(const Extent& other) const {
    return {std::min(begin, other.begin), std::max(end, other.end)};
  }
  bool operator==(const Extent&) const = default;
};

// The elements of a storage that a view touches, whatever their order. A
// transposed, reshaped or expanded view has the region of its base.
struct Region {
  // For a view with at least one element.
  static Region Of(absl::Span<const int64_t> sizes,
                   absl::Span<const int64_t> strides, int64_t offset,
                   int element_bytes, int dtype);

  bool dense() const { return strided.empty(); }
  Dims dims() const;
  int64_t elements() const;
  int64_t bytes() const {
    return dense() ? extent.bytes() : elements() * element_bytes;
  }
  // It may say no wrongly if this region has gaps, but never yes.
  bool Covers(const Region& other) const {
    return dense() ? extent.Contains(other.extent) : *this == other;
  }
  // It may say yes wrongly, but never no. It tells slices of one tensor apart.
  bool Overlaps(const Region& other) const {
    return extent.Overlaps(other.extent) &&
           ((dense() && other.dense()) || !Interleaves(other));
  }
  // Whether each lies wholly in the gaps of the other.
  bool Interleaves(const Region& other) const;
  bool operator==(const Region&) const = default;

  Extent extent;
  int16_t element_bytes = 0;
  int16_t dtype = 0;
  // By falling stride, and merged where they can be. Empty if it is dense.
  std::vector<Dim> strided;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_BASE_REGION_H_
