#ifndef NANHOUND_TRACER_TAPE_SCAN_ITEM_H_
#define NANHOUND_TRACER_TAPE_SCAN_ITEM_H_

#include <ATen/core/Tensor.h>
#include <c10/core/ScalarType.h>

#include <cmath>
#include <optional>

#include "kernels/scanner.h"
#include "proto/trace.pb.h"
#include "tracer/base/region.h"

namespace nanhound {

// Of the dtype, or of a complex dtype's parts. Nothing if it cannot be NaN.
inline std::optional<Format> FormatOf(c10::ScalarType dtype) {
  switch (c10::toRealValueType(dtype)) {
    case c10::kHalf:
      return Format::kFloat16;
    case c10::kBFloat16:
      return Format::kBFloat16;
    case c10::kFloat:
      return Format::kFloat32;
    case c10::kDouble:
      return Format::kFloat64;
    case c10::kFloat8_e4m3fn:
      return Format::kFloat8E4M3FN;
    case c10::kFloat8_e4m3fnuz:
      return Format::kFloat8E4M3FNUZ;
    case c10::kFloat8_e5m2:
      return Format::kFloat8E5M2;
    case c10::kFloat8_e5m2fnuz:
      return Format::kFloat8E5M2FNUZ;
    case c10::kFloat8_e8m0fnu:
      return Format::kFloat8E8M0FNU;
    default:
      return std::nullopt;
  }
}

// For a region of floats whose first element is at `data`.
inline ScanItem ScanItemOf(const void* data, const Region& region) {
  const auto dtype = static_cast<c10::ScalarType>(region.dtype);
  ScanItem item{data, *FormatOf(dtype), region.dims()};
  if (!c10::isComplexType(dtype)) return item;
  for (Dim& dim : item.dims) dim.stride *= 2;
  if (item.dims.back().stride == 2) {
    item.dims.back() = {item.dims.back().size * 2, 1};
  } else {
    item.dims.push_back({2, 1});
  }
  return item;
}

inline ScanItem ScanItemOf(const c10::Storage& storage, const Region& region) {
  return ScanItemOf(
      static_cast<const char*>(storage.data()) + region.extent.begin, region);
}

// For the memory of a dense tensor, read as floats of `dtype`.
inline ScanItem ScanItemOf(const at::Tensor& dense, c10::ScalarType dtype) {
  return ScanItemOf(dense.const_data_ptr(),
                    {{0, static_cast<int64_t>(dense.nbytes())},
                     static_cast<int16_t>(dense.element_size()),
                     static_cast<int16_t>(dtype)});
}

// For an item that wanted its squares. NaN unless it is finite.
inline double NormOf(const Census& census) {
  return census.clean() && std::isfinite(census.squares)
             ? std::sqrt(census.squares)
             : std::nan("");
}

// A scan gives only magnitudes. But in a format with no sign, a float's last
// byte is at least 2 if the float is negative. It must have several bytes.
inline ScanItem SignItemOf(const ScanItem& single, int64_t bytes) {
  return {static_cast<const char*>(single.data) + bytes - 1,
          Format::kFloat8E8M0FNU};
}

inline bool IsNegative(const Census& sign) {
  return !sign.clean() || sign.max_abs >= 2;
}

inline pb::Census ToProto(const Census& census) {
  pb::Census out;
  out.set_nan(census.nan);
  out.set_pos_inf(census.pos_inf);
  out.set_neg_inf(census.neg_inf);
  out.set_max_abs(census.max_abs);
  return out;
}

}  // namespace nanhound

#endif  // NANHOUND_TRACER_TAPE_SCAN_ITEM_H_
