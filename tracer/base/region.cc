#include "tracer/base/region.h"

#include <algorithm>

namespace nanhound {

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
