#include "tracer/region.h"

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

  Region region{{offset * element_bytes, (last + 1) * element_bytes},
                static_cast<int16_t>(element_bytes),
                static_cast<int16_t>(dtype)};
  for (const Dim& dim : dims) {
    if (!region.dims.empty() &&
        region.dims.back().stride == dim.size * dim.stride) {
      region.dims.back() = {region.dims.back().size * dim.size, dim.stride};
    } else {
      region.dims.push_back(dim);
    }
  }
  if (region.dims.empty()) region.dims.push_back({1, 1});
  return region;
}

int64_t Region::elements() const {
  int64_t count = 1;
  for (const Dim& dim : dims) count *= dim.size;
  return count;
}

}  // namespace nanhound
