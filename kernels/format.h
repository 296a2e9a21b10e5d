#ifndef NANHOUND_KERNELS_FORMAT_H_
#define NANHOUND_KERNELS_FORMAT_H_

#include <cstdint>

namespace nanhound {

// A complex tensor is scanned as its parts: a further dimension of size 2.
enum class Format : uint8_t {
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kFloat8E4M3FN,
  kFloat8E4M3FNUZ,
  kFloat8E5M2,
  kFloat8E5M2FNUZ,
  kFloat8E8M0FNU,
};

}  // namespace nanhound

#endif  // NANHOUND_KERNELS_FORMAT_H_
