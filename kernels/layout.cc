#include "kernels/layout.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "absl/status/status.h"

namespace nanhound {
namespace {

double Decode(uint64_t bits, int mantissa_bits, int bias) {
  const int exponent = static_cast<int>(bits >> mantissa_bits);
  const uint64_t one = uint64_t{1} << mantissa_bits;
  const uint64_t mantissa = (bits & (one - 1)) | (exponent > 0 ? one : 0);
  return std::ldexp(static_cast<double>(mantissa),
                    std::max(exponent, 1) - bias - mantissa_bits);
}

double Magnitude(Format format, uint64_t bits) {
  switch (format) {
    case Format::kFloat16:
      return Decode(bits, 10, 15);
    case Format::kBFloat16:
      return Decode(bits, 7, 127);
    case Format::kFloat32:
      return Decode(bits, 23, 127);
    case Format::kFloat8E4M3FN:
      return Decode(bits, 3, 7);
    case Format::kFloat8E4M3FNUZ:
      return Decode(bits, 3, 8);
    case Format::kFloat8E5M2:
      return Decode(bits, 2, 15);
    case Format::kFloat8E5M2FNUZ:
      return Decode(bits, 2, 16);
    case Format::kFloat8E8M0FNU:
      return std::ldexp(1.0, static_cast<int>(bits) - 127);
    case Format::kFloat64:
      break;
  }
  return std::bit_cast<double>(bits);
}

// Refuses what would otherwise crash the scan.
absl::StatusOr<int64_t> CountElements(const void* data, const Dims& dims,
                                      int element_bytes) {
  int64_t count = 1;
  bool overflow = false;
  for (const Dim& dim : dims) {
    if (dim.size == 0) return 0;
    if (dim.size < 0 || dim.stride < 0) {
      return absl::InvalidArgumentError("a size or a stride is negative");
    }
    int64_t span = 0;
    overflow |=
        __builtin_mul_overflow(count, dim.size, &count) ||
        (dim.size > 1 && (__builtin_mul_overflow(dim.size, dim.stride, &span) ||
                          __builtin_mul_overflow(span, element_bytes, &span)));
  }
  if (overflow) return absl::InvalidArgumentError("the item is too large");
  if (data == nullptr) return absl::InvalidArgumentError("the data is null");
  return count;
}

void AppendOrMerge(const Dim& inner, Dims& dims) {
  if (!dims.empty() && dims.back().stride == inner.size * inner.stride) {
    dims.back() = {dims.back().size * inner.size, inner.stride};
  } else {
    dims.push_back(inner);
  }
}

void FindRows(const Dims& dims, int element_bytes, ScanLayout& layout) {
  absl::InlinedVector<Dim, 8> sorted;
  for (const Dim& dim : dims) {
    if (dim.stride == 0) {
      layout.rule.repeats *= dim.size;
    } else if (dim.size > 1) {
      sorted.push_back(dim);
    }
  }
  layout.rule.elements /= layout.rule.repeats;
  std::sort(sorted.begin(), sorted.end(),
            [](const Dim& a, const Dim& b) { return a.stride > b.stride; });
  for (const Dim& dim : sorted) AppendOrMerge(dim, layout.rows);
  layout.row_elements = 1;
  if (!layout.rows.empty() && layout.rows.back().stride == 1) {
    layout.row_elements = layout.rows.back().size;
    layout.rows.pop_back();
  }
  for (Dim& dim : layout.rows) dim.stride *= element_bytes;
}

}  // namespace

int ElementBytes(Format format) {
  return VisitEncoding(
      format, []<typename E>(E) -> int { return sizeof(typename E::Bits); });
}

Census CensusRule::Apply(const Tally& tally) const {
  // Bits of 0 are not a zero in every format.
  const bool any_finite = tally.nan + tally.pos_inf + tally.neg_inf < elements;
  return {.nan = tally.nan * repeats,
          .pos_inf = tally.pos_inf * repeats,
          .neg_inf = tally.neg_inf * repeats,
          .max_abs = any_finite ? Magnitude(format, tally.max_bits) : 0,
          .squares = wants_squares ? tally.squares * repeats : 0};
}

absl::StatusOr<ScanLayout> LayOut(const ScanItem& item) {
  const int element_bytes = ElementBytes(item.format);
  const absl::StatusOr<int64_t> count =
      CountElements(item.data, item.dims, element_bytes);
  if (!count.ok()) return count.status();
  absl::StatusOr<ScanLayout> layout(absl::in_place);
  layout->data = static_cast<const char*>(item.data);
  layout->row_elements = *count;
  layout->rule = {item.format, static_cast<uint64_t>(*count), 1,
                  item.wants_squares};
  if (*count > 1 && (item.dims.size() > 1 || item.dims[0].stride != 1)) {
    FindRows(item.dims, element_bytes, *layout);
  }
  return layout;
}

absl::StatusOr<IndexLayout> LayOut(const IndexItem& item) {
  const absl::StatusOr<int64_t> count = CountElements(
      item.data, item.dims, item.is_int64 ? sizeof(int64_t) : sizeof(int32_t));
  if (!count.ok()) return count.status();
  absl::StatusOr<IndexLayout> layout(absl::in_place);
  layout->count = *count;
  for (const Dim& dim : item.dims) {
    if (*count > 0 && dim.size > 1) AppendOrMerge(dim, layout->dims);
  }
  return layout;
}

}  // namespace nanhound
