#include "tests/kernels/reference.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

namespace nanhound {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInf = std::numeric_limits<double>::infinity();

// As if every exponent were that of a finite number.
double MiniFloat(int bits, int exponent_bits, int mantissa_bits, int bias) {
  const int steps = 1 << mantissa_bits;
  const double fraction = static_cast<double>(bits % steps) / steps;
  const int exponent = bits / steps % (1 << exponent_bits);
  const double sign = bits >> (exponent_bits + mantissa_bits) != 0 ? -1 : 1;
  return sign * (exponent == 0 ? fraction * std::exp2(1 - bias)
                               : (1 + fraction) * std::exp2(exponent - bias));
}

double Half(int bits) {
  const double value = MiniFloat(bits, 5, 10, 15);
  if (std::abs(value) < 65536) return value;
  return std::abs(value) == 65536 ? value * kInf : kNan;
}

}  // namespace

int WidthOf(Format format) {
  switch (format) {
    case Format::kFloat64:
      return 8;
    case Format::kFloat32:
      return 4;
    case Format::kFloat16:
    case Format::kBFloat16:
      return 2;
    default:
      return 1;
  }
}

double ValueAt(const char* element, Format format) {
  uint64_t wide = 0;
  std::memcpy(&wide, element, WidthOf(format));
  const auto bits = static_cast<uint32_t>(wide);
  switch (format) {
    case Format::kFloat64:
      return std::bit_cast<double>(wide);
    case Format::kFloat32:
      return std::bit_cast<float>(bits);
    case Format::kBFloat16:
      return std::bit_cast<float>(bits << 16);
    case Format::kFloat16:
      return Half(bits);
    case Format::kFloat8E5M2:
      return Half(bits << 8);
    case Format::kFloat8E4M3FN:
      return bits == 0x7F || bits == 0xFF ? kNan : MiniFloat(bits, 4, 3, 7);
    case Format::kFloat8E4M3FNUZ:
      return bits == 0x80 ? kNan : MiniFloat(bits, 4, 3, 8);
    case Format::kFloat8E5M2FNUZ:
      return bits == 0x80 ? kNan : MiniFloat(bits, 5, 2, 16);
    case Format::kFloat8E8M0FNU:
      return bits == 0xFF ? kNan : std::exp2(bits - 127.0);
  }
  return kNan;
}

std::vector<int64_t> Offsets(const Dims& dims) {
  std::vector<int64_t> offsets = {0};
  for (const Dim& dim : dims) {
    std::vector<int64_t> longer;
    for (const int64_t offset : offsets) {
      for (int64_t i = 0; i < dim.size; ++i) {
        longer.push_back(offset + i * dim.stride);
      }
    }
    offsets = std::move(longer);
  }
  return offsets;
}

Census ReferenceCensus(const char* data, Format format, const Dims& dims) {
  Census census;
  for (const int64_t offset : Offsets(dims)) {
    const double value = ValueAt(data + offset * WidthOf(format), format);
    if (std::isnan(value)) {
      ++census.nan;
    } else if (std::isinf(value)) {
      ++(value > 0 ? census.pos_inf : census.neg_inf);
    } else {
      census.max_abs = std::max(census.max_abs, std::abs(value));
    }
  }
  return census;
}

void PrintTo(const Census& census, std::ostream* out) {
  *out << census.nan << " NaN, " << census.pos_inf << " +Inf, "
       << census.neg_inf << " -Inf, largest " << census.max_abs;
}

}  // namespace nanhound
