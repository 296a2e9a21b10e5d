#ifndef NANHOUND_KERNELS_ENCODING_H_
#define NANHOUND_KERNELS_ENCODING_H_

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernels/format.h"

// What the bits of each format mean. The CPU and CUDA scans share this. They
// count and compare with integers only, so that no floating-point mode can
// change a verdict.

#ifdef __CUDACC__
#define NANHOUND_INLINE __host__ __device__ __forceinline__
#else
#define NANHOUND_INLINE inline __attribute__((always_inline))
#endif

namespace nanhound {

// Finite magnitudes order as their bits do, and all others lie above them.
template <typename BitsType, BitsType kMask, BitsType kLargest, bool kInfinite,
          bool kNanAtSign = false>
struct Encoding {
  using Bits = BitsType;
  static constexpr Bits kMagnitudeMask = kMask;
  static constexpr Bits kSign = static_cast<Bits>(~kMask);
  static constexpr Bits kMaxFinite = kLargest;
  // If so, it is the magnitude after kMaxFinite.
  static constexpr bool kHasInfinity = kInfinite;
  // The exception to the order: NaN has the bits of -0.
  static constexpr bool kNegativeZeroIsNan = kNanAtSign;
};

// Calls `visitor` with the Encoding of `format`.
template <typename Visitor>
NANHOUND_INLINE auto VisitEncoding(Format format, const Visitor& visitor) {
  switch (format) {
    case Format::kFloat16:
      return visitor(Encoding<uint16_t, 0x7FFF, 0x7BFF, true>());
    case Format::kBFloat16:
      return visitor(Encoding<uint16_t, 0x7FFF, 0x7F7F, true>());
    case Format::kFloat64:
      return visitor(
          Encoding<uint64_t, 0x7FFFFFFFFFFFFFFF, 0x7FEFFFFFFFFFFFFF, true>());
    case Format::kFloat8E4M3FN:
      return visitor(Encoding<uint8_t, 0x7F, 0x7E, false>());
    case Format::kFloat8E5M2:
      return visitor(Encoding<uint8_t, 0x7F, 0x7B, true>());
    case Format::kFloat8E4M3FNUZ:
    case Format::kFloat8E5M2FNUZ:
      return visitor(Encoding<uint8_t, 0x7F, 0x7F, false, true>());
    case Format::kFloat8E8M0FNU:
      return visitor(Encoding<uint8_t, 0xFF, 0xFE, false>());
    case Format::kFloat32:
      break;
  }
  return visitor(Encoding<uint32_t, 0x7FFFFFFF, 0x7F7FFFFF, true>());
}

template <typename T>
NANHOUND_INLINE T Larger(T a, T b) {
  return a > b ? a : b;
}

template <typename E>
using SumOf = std::conditional_t<sizeof(typename E::Bits) == 8, double, float>;

// For a finite element of 16 bits or more.
template <typename E>
NANHOUND_INLINE SumOf<E> SquareOf(typename E::Bits bits) {
  // The bits of bfloat16 lead those of a float. So do float16's, but for an
  // exponent that is three bits shorter.
  constexpr bool kIsFloat16 = E::kMaxFinite == 0x7BFF;
  constexpr int kShift = sizeof(bits) != 2 ? 0 : kIsFloat16 ? 13 : 16;
  using Wide = std::conditional_t<sizeof(bits) == 8, uint64_t, uint32_t>;
  const Wide wide = static_cast<Wide>(bits & E::kMagnitudeMask) << kShift;
  SumOf<E> magnitude;
  memcpy(&magnitude, &wide, sizeof(wide));
  if constexpr (kIsFloat16) magnitude *= 0x1p112F;
  return sizeof(bits) == 1 ? 0 : magnitude * magnitude;
}

// A census whose largest finite magnitude is still bits. It has no initial
// values, so that it can live in a kernel's shared memory.
struct Tally {
  uint64_t nan;
  uint64_t pos_inf;
  uint64_t neg_inf;
  uint64_t max_bits;
  double squares;

  NANHOUND_INLINE void Merge(const Tally& other) {
    nan += other.nan;
    pos_inf += other.pos_inf;
    neg_inf += other.neg_inf;
    max_bits = Larger(max_bits, other.max_bits);
    squares += other.squares;
  }
};

// Counts a short run exactly, with no branch, in integers as narrow as `Count`.
template <typename E, typename Count>
class Counter {
 public:
  using Bits = typename E::Bits;

  NANHOUND_INLINE void Add(Bits bits) {
    const Bits magnitude = bits & E::kMagnitudeMask;
    if constexpr (E::kHasInfinity) {
      constexpr Bits kInfinity = E::kMaxFinite + 1;
      nan_ += magnitude > kInfinity;
      pos_inf_ += bits == kInfinity;
      neg_inf_ += bits == (kInfinity | E::kSign);
    } else if constexpr (E::kNegativeZeroIsNan) {
      nan_ += bits == E::kSign;
    } else {
      nan_ += magnitude > E::kMaxFinite;
    }
    const Bits keep = -static_cast<Bits>(magnitude <= E::kMaxFinite);
    max_bits_ = Larger<Bits>(max_bits_, magnitude & keep);
  }

  NANHOUND_INLINE Tally tally() const {
    return {nan_, pos_inf_, neg_inf_, max_bits_, 0};
  }

 private:
  Count nan_ = 0;
  Count pos_inf_ = 0;
  Count neg_inf_ = 0;
  Bits max_bits_ = 0;
};

}  // namespace nanhound

#endif  // NANHOUND_KERNELS_ENCODING_H_
