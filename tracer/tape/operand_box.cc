#include "tracer/tape/operand_box.h"

#include <utility>

#include "absl/algorithm/container.h"

namespace nanhound {
namespace {

int64_t ElementBytes(const Operand& operand) {
  return static_cast<int64_t>(c10::elementSize(operand.dtype));
}

int64_t OffsetOf(const Operand& operand, const Box& box) {
  int64_t offset = operand.offset;
  for (size_t dim = 0; dim < box.size(); ++dim) {
    offset += box[dim].begin * operand.strides()[dim];
  }
  return offset;
}

int64_t FloorDivide(int64_t a, int64_t b) {
  return a / b - (a % b < 0 ? 1 : 0);
}

// How many elements one index of `dim` reaches over. Nothing unless the other
// dimensions stay within that, or step over all of `dim`.
std::optional<int64_t> ReachOfOneIndex(const Operand& operand, size_t dim) {
  const int64_t stride = operand.strides()[dim];
  int64_t reach = 1;
  for (const size_t other : DimsByStride(operand)) {
    if (other == dim ||
        operand.strides()[other] % (stride * operand.sizes()[dim]) == 0) {
      continue;
    }
    reach += (operand.sizes()[other] - 1) * operand.strides()[other];
  }
  return reach <= stride ? std::optional(reach) : std::nullopt;
}

// The dimension of `to` in which every shared element has the same index as in
// `dim` of `from`, as after a transpose.
std::optional<size_t> SameDim(const Operand& from, size_t dim,
                              const Operand& to) {
  const int64_t stride = from.strides()[dim];
  const int64_t size = from.sizes()[dim];
  for (const size_t same : DimsByStride(to)) {
    if (to.strides()[same] != stride || to.sizes()[same] != size) continue;
    const std::optional<int64_t> from_reach = ReachOfOneIndex(from, dim);
    const std::optional<int64_t> to_reach = ReachOfOneIndex(to, same);
    if (!from_reach || !to_reach) break;
    const int64_t span = stride * size;
    int64_t shift = from.offset - to.offset;
    shift -= FloorDivide(shift + stride, span) * span;
    const int64_t together =
        std::max(shift + *from_reach, *to_reach) - std::min<int64_t>(shift, 0);
    if (together <= stride) return same;
  }
  return std::nullopt;
}

std::optional<Box> BoxBySameDims(const Operand& from, const Box& box,
                                 const Operand& to) {
  if (ElementBytes(from) != ElementBytes(to)) return std::nullopt;
  Box same = WholeBox(to);
  for (const size_t dim : DimsByStride(from)) {
    if (box[dim].size() == from.sizes()[dim]) continue;
    const std::optional<size_t> its = SameDim(from, dim, to);
    if (!its) return std::nullopt;
    same[*its] = box[dim];
  }
  return same;
}

struct Cover {
  Box box;
  bool exact = false;  // It has no element outside the extent.
};

// A box with all of the operand's elements that lie in `extent`.
std::optional<Cover> CoverOf(const Operand& operand, const Extent& extent) {
  Box box = WholeBox(operand);
  Extent rest = RegionOf(operand, box).extent;
  for (const size_t dim : DimsByStride(operand)) {
    const int64_t stride = operand.strides()[dim] * ElementBytes(operand);
    const int64_t reach = rest.bytes() - (box[dim].size() - 1) * stride;
    box[dim] = box[dim].Overlap(
        {FloorDivide(extent.begin - rest.begin - reach, stride) + 1,
         FloorDivide(extent.end - 1 - rest.begin, stride) + 1});
    if (box[dim].size() <= 0) return std::nullopt;
    rest = RegionOf(operand, box).extent;
    if (box[dim].size() > 1) break;
  }
  if (!extent.Overlaps(rest)) return std::nullopt;
  return Cover{std::move(box), extent.Contains(rest)};
}

}  // namespace

Box WholeBox(const Operand& operand) {
  Box box;
  for (const int64_t size : operand.sizes()) box.push_back({0, size});
  return box;
}

Region RegionOf(const Operand& operand, const Box& box) {
  absl::InlinedVector<int64_t, 6> sizes;
  for (const IndexRange& range : box) sizes.push_back(range.size());
  return Region::Of(sizes, {operand.strides().data(), operand.strides().size()},
                    OffsetOf(operand, box),
                    static_cast<int>(ElementBytes(operand)),
                    static_cast<int>(operand.dtype));
}

Operand Narrow(const Operand& operand, const Box& box) {
  Operand part = operand;
  if (box == WholeBox(operand)) return part;
  for (size_t dim = 0; dim < box.size(); ++dim) {
    part.shape[dim] = box[dim].size();
  }
  part.offset = OffsetOf(operand, box);
  if (!operand.value) return part;
  part.address = static_cast<const char*>(operand.address) +
                 (part.offset - operand.offset) * ElementBytes(operand);
  part.value = MakeShared<Value>(RegionOf(operand, box));
  part.value->is_float = operand.value->is_float;
  return part;
}

std::optional<Box> BoxWithin(const Operand& from, const Box& box,
                             const Operand& to) {
  if (std::optional<Box> same = BoxBySameDims(from, box, to)) return same;
  const Extent extent = RegionOf(from, box).extent;
  // Unless the box is all that `from` has there, the extent says too much.
  const std::optional<Cover> own = CoverOf(from, extent);
  if (!own || own->box != box) return std::nullopt;
  std::optional<Cover> cover = CoverOf(to, extent);
  if (!cover || !cover->exact) return std::nullopt;
  return std::move(cover->box);
}

std::optional<Box> BoxAround(const Operand& from, const Box& box,
                             const Operand& to) {
  std::optional<Cover> cover = CoverOf(to, RegionOf(from, box).extent);
  if (!cover) return std::nullopt;
  if (std::optional<Box> same = BoxBySameDims(from, box, to)) {
    // It is all of `to` if `from` is whole, however little of it `from` sees.
    return same;
  }
  return std::move(cover->box);
}

absl::InlinedVector<size_t, 6> DimsByStride(const Operand& operand) {
  absl::InlinedVector<size_t, 6> dims;
  for (size_t dim = 0; dim < operand.sizes().size(); ++dim) {
    if (operand.sizes()[dim] > 1 && operand.strides()[dim] > 0) {
      dims.push_back(dim);
    }
  }
  absl::c_stable_sort(dims, [&](size_t a, size_t b) {
    return operand.strides()[a] > operand.strides()[b];
  });
  return dims;
}

}  // namespace nanhound
