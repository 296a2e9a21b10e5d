#include "tracer/base/region.h"

#include <algorithm>

namespace nanhound {
namespace {

// A region in bytes, as seen within one period of a stride.
struct Folded {
  explicit Folded(const Region& region)
      : begin(region.extent.begin), width(region.extent.bytes()) {
    for (const Dim& dim : region.strided) {
      if (dim.stride == 1) continue;
      dims.push_back({dim.size, dim.stride * region.element_bytes});
    }
  }

  int64_t widest_stride() const { return dims.empty() ? 0 : dims[0].stride; }

  // False if it does not lie within one period.
  bool Fold(int64_t period) {
    if (widest_stride() == period) {
      width -= (dims[0].size - 1) * period;
      dims.erase(dims.begin());
    }
    begin %= period;
    return begin + width <= period;
  }

  int64_t begin;
  int64_t width;
  absl::InlinedVector<Dim, 4> dims;
};

}  // namespace

bool Region::Interleaves(const Region& other) const {
  // Bytes that differ modulo a stride are different bytes.
  Folded a(*this);
  Folded b(other);
  while (const int64_t period =
             std::max(a.widest_stride(), b.widest_stride())) {
    if (!a.Fold(period) || !b.Fold(period)) return false;
    if (a.begin + a.width <= b.begin || b.begin + b.width <= a.begin) {
      return true;
    }
  }
  return false;
}

Region Region::Of(absl::Span<const int64_t> sizes,
                  absl::Span<const int64_t> strides, int64_t offset,
                  int element_bytes, int dtype) {
  absl::InlinedVector<Dim, 8> dims;
  int64_t last = offset;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] == 1 || strides[i] == 0) continue;
    dims.push_back({sizes[i], strides[i]});
    last += (sizes[i] - 1) * strides[i];
  }
  std::sort(dims.begin(), dims.end(),
            [](const Dim& a, const Dim& b) { return a.stride > b.stride; });

  Dims merged;
  for (const Dim& dim : dims) {
    if (!merged.empty() && merged.back().stride == dim.size * dim.stride) {
      merged.back() = {merged.back().size * dim.size, dim.stride};
    } else {
      merged.push_back(dim);
    }
  }
  if (merged.size() == 1 && merged[0].stride == 1) merged.clear();
  return {{offset * element_bytes, (last + 1) * element_bytes},
          static_cast<int16_t>(element_bytes),
          static_cast<int16_t>(dtype),
          {merged.begin(), merged.end()}};
}

Dims Region::dims() const {
  return dense() ? Dims{{elements(), 1}} : Dims(strided.begin(), strided.end());
}

int64_t Region::elements() const {
  if (dense()) return extent.bytes() / element_bytes;
  int64_t count = 1;
  for (const Dim& dim : strided) count *= dim.size;
  return count;
}

}  // namespace nanhound
