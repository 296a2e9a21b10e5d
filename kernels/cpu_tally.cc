#include "kernels/cpu_tally.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

// The compiler vectorises these loops, once for each instruction set.
namespace nanhound {
namespace {

// A block is still in L1 if it must be read again, and its counts fit 16 bits.
constexpr int64_t kBlockBytes = 8192;

template <typename Bits>
NANHOUND_INLINE Bits Load(const char* data, int64_t index) {
  Bits bits;
  std::memcpy(&bits, data + index * sizeof(Bits), sizeof(Bits));
  return bits;
}

template <typename E>
NANHOUND_INLINE Tally TallyBlock(const char* data, int64_t count) {
  using Bits = typename E::Bits;
  // x86 has more signed comparisons than unsigned ones, except for bytes.
  using Magnitude =
      std::conditional_t<sizeof(Bits) == 1, Bits, std::make_signed_t<Bits>>;
  Magnitude largest = 0;
  Bits negative_zeros = 0;
  for (int64_t i = 0; i < count; ++i) {
    const Bits bits = Load<Bits>(data, i);
    largest = Larger<Magnitude>(largest, bits & E::kMagnitudeMask);
    if constexpr (E::kNegativeZeroIsNan) negative_zeros |= bits == E::kSign;
  }
  if (static_cast<Bits>(largest) <= E::kMaxFinite && negative_zeros == 0) {
    return {.max_bits = static_cast<Bits>(largest)};
  }
  Counter<E, std::conditional_t<sizeof(Bits) == 1, uint16_t, Bits>> counter;
  for (int64_t i = 0; i < count; ++i) counter.Add(Load<Bits>(data, i));
  return counter.tally();
}

template <typename E>
NANHOUND_INLINE Tally TallyRow(const char* data, int64_t count) {
  constexpr int64_t kElementBytes = sizeof(typename E::Bits);
  constexpr int64_t kBlock = kBlockBytes / kElementBytes;
  Tally tally = {};
  for (int64_t i = 0; i < count; i += kBlock) {
    tally.Merge(
        TallyBlock<E>(data + i * kElementBytes, std::min(kBlock, count - i)));
  }
  return tally;
}

template <typename E>
double SquaresOfRow(const char* data, int64_t count) {
  using Bits = typename E::Bits;
  // Separate sums can be vectorised, and short ones lose little to rounding.
  constexpr int64_t kLanes = 16;
  constexpr int64_t kRun = 64 * kLanes;
  double total = 0;
  int64_t i = 0;
  for (; i + kRun <= count; i += kRun) {
    SumOf<E> sums[kLanes] = {};
    for (int64_t at = i; at < i + kRun; at += kLanes) {
      for (int64_t lane = 0; lane < kLanes; ++lane)
        sums[lane] += SquareOf<E>(Load<Bits>(data, at + lane));
    }
    for (const double sum : sums) total += sum;
  }
  for (; i < count; ++i) total += SquareOf<E>(Load<Bits>(data, i));
  return total;
}

#ifdef __x86_64__
template <typename E>
__attribute__((target("avx2"))) Tally TallyRowAvx2(const char* data,
                                                   int64_t count) {
  return TallyRow<E>(data, count);
}
#endif

}  // namespace

double SumOfSquares(Format format, const char* data, int64_t count) {
  return VisitEncoding(
      format, [&]<typename E>(E) { return SquaresOfRow<E>(data, count); });
}

RowTallier PortableRowTallier(Format format) {
  return VisitEncoding(
      format, []<typename E>(E) -> RowTallier { return &TallyRow<E>; });
}

RowTallier FastestRowTallier(Format format) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) {
    return VisitEncoding(
        format, []<typename E>(E) -> RowTallier { return &TallyRowAvx2<E>; });
  }
#endif
  return PortableRowTallier(format);
}

}  // namespace nanhound
