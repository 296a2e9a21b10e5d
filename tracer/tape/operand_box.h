// A tensor can be too large to save or to run again, so work is done on a box
// of it: one range of indices in each dimension. Views are not on the tape, so
// a box is carried from one view of a storage to another by its addresses.
//
// Narrow() needs the Tracer's lock. The rest only read the operands' layouts.
#ifndef NANHOUND_TRACER_TAPE_OPERAND_BOX_H_
#define NANHOUND_TRACER_TAPE_OPERAND_BOX_H_

#include <algorithm>
#include <cstdint>
#include <optional>

#include "absl/container/inlined_vector.h"
#include "tracer/base/region.h"
#include "tracer/tape/tape.h"

namespace nanhound {

struct IndexRange {
  int64_t size() const { return end - begin; }
  bool Contains(const IndexRange& other) const {
    return begin <= other.begin && other.end <= end;
  }
  IndexRange Hull(const IndexRange& other) const {
    return {std::min(begin, other.begin), std::max(end, other.end)};
  }
  IndexRange Overlap(const IndexRange& other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  bool operator==(const IndexRange&) const = default;

  int64_t begin = 0;
  int64_t end = 0;
};

using Box = absl::InlinedVector<IndexRange, 6>;

Box WholeBox(const Operand& operand);

// The part of its storage that the box touches. The box must not be empty.
Region RegionOf(const Operand& operand, const Box& box);

// The operand as if the op had been given only the box, with the same strides.
// Restore() works on it. Its value is a new one, with no history or census.
Operand Narrow(const Operand& operand, const Box& box);

// The elements of `to` that lie in this box of `from`, which is another view of
// its storage. Nothing if there are none, or if they form no box.
std::optional<Box> BoxWithin(const Operand& from, const Box& box,
                             const Operand& to);

// A box of `to` with all that it shares with this box of `from`, and perhaps
// more. Nothing if it is plain that they share no element.
std::optional<Box> BoxAround(const Operand& from, const Box& box,
                             const Operand& to);

// Its dimensions of several distinct elements, by falling stride.
absl::InlinedVector<size_t, 6> DimsByStride(const Operand& operand);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_TAPE_OPERAND_BOX_H_
