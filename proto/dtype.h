// The command does not link LibTorch, so it has its own list of dtypes.
#ifndef NANHOUND_PROTO_DTYPE_H_
#define NANHOUND_PROTO_DTYPE_H_

#include "absl/strings/string_view.h"

namespace nanhound {

// A dtype that a trace may name.
struct Dtype {
  absl::string_view name;
  int bytes = 0;
  double largest = 0;  // The largest finite value; 0 if it is not a float.
};

inline constexpr double kFloat16Largest = 65504;

inline constexpr Dtype kDtypes[] = {
    {"bool", 1},
    {"uint8", 1},
    {"int8", 1},
    {"uint16", 2},
    {"int16", 2},
    {"uint32", 4},
    {"int32", 4},
    {"uint64", 8},
    {"int64", 8},
    {"float8_e4m3fn", 1, 448},
    {"float8_e4m3fnuz", 1, 240},
    {"float8_e5m2", 1, 57344},
    {"float8_e5m2fnuz", 1, 57344},
    {"float8_e8m0fnu", 1, 0x1p127},
    {"float16", 2, kFloat16Largest},
    {"bfloat16", 2, 0x1.fep127},
    {"float32", 4, 0x1.fffffep127},
    {"float64", 8, 0x1.fffffffffffffp1023},
    {"complex32", 4, kFloat16Largest},
    {"complex64", 8, 0x1.fffffep127},
    {"complex128", 16, 0x1.fffffffffffffp1023},
};

// Null if there is none of that name.
inline const Dtype* FindDtype(absl::string_view name) {
  for (const Dtype& dtype : kDtypes) {
    if (dtype.name == name) return &dtype;
  }
  return nullptr;
}

}  // namespace nanhound

#endif  // NANHOUND_PROTO_DTYPE_H_
