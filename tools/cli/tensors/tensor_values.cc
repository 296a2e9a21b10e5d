#include "tools/cli/tensors/tensor_values.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/types/span.h"
#include "proto/base/status_macros.h"
#include "proto/print/phrases.h"

namespace nanhound {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInf = std::numeric_limits<double>::infinity();

// A sign, an exponent and a mantissa, with every pattern taken as finite.
double Minifloat(uint32_t bits, int exponent_bits, int mantissa_bits,
                 int bias) {
  const uint32_t mantissa = bits & ((1U << mantissa_bits) - 1);
  const int exponent = (bits >> mantissa_bits) & ((1U << exponent_bits) - 1);
  const uint32_t leading_one = exponent == 0 ? 0 : 1U << mantissa_bits;
  const double magnitude = std::ldexp(
      leading_one + mantissa, std::max(exponent, 1) - bias - mantissa_bits);
  return (bits >> (exponent_bits + mantissa_bits)) != 0 ? -magnitude
                                                        : magnitude;
}

double Half(uint32_t bits) {
  const uint32_t magnitude = bits & 0x7FFF;
  if (magnitude > 0x7C00) return kNan;
  if (magnitude == 0x7C00) return bits == magnitude ? kInf : -kInf;
  return Minifloat(bits, 5, 10, 15);
}

double Float8(absl::string_view name, uint32_t bits) {
  if (name == "float8_e5m2") return Half(bits << 8);
  if (name == "float8_e4m3fn") {
    return (bits & 0x7F) == 0x7F ? kNan : Minifloat(bits, 4, 3, 7);
  }
  if (name == "float8_e8m0fnu") {
    return bits == 0xFF ? kNan : std::ldexp(1, static_cast<int>(bits) - 127);
  }
  if (bits == 0x80) return kNan;
  return name == "float8_e4m3fnuz" ? Minifloat(bits, 4, 3, 8)
                                   : Minifloat(bits, 5, 2, 16);
}

uint64_t Bits(const char* bytes, int size) {
  static_assert(std::endian::native == std::endian::little);
  uint64_t bits = 0;
  std::memcpy(&bits, bytes, size);
  return bits;
}

double Real(absl::string_view name, const char* bytes, int size) {
  const uint64_t bits = Bits(bytes, size);
  if (size == 8) return std::bit_cast<double>(bits);
  const auto low = static_cast<uint32_t>(bits);
  if (size == 4) return std::bit_cast<float>(low);
  if (size == 1) return Float8(name, low);
  return name == "bfloat16" ? std::bit_cast<float>(low << 16) : Half(low);
}

std::string RealText(double value, int size) {
  if (!std::isfinite(value)) return Number(value);
  return absl::StrFormat("%.*g", size == 8 ? 17 : size == 4 ? 9 : 5, value);
}

}  // namespace

Value DecodeValue(const Dtype& dtype, const char* bytes) {
  if (absl::StartsWith(dtype.name, "complex")) {
    const int half = dtype.bytes / 2;
    return std::complex<double>(Real(dtype.name, bytes, half),
                                Real(dtype.name, bytes + half, half));
  }
  if (dtype.largest > 0) return Real(dtype.name, bytes, dtype.bytes);
  const uint64_t bits = Bits(bytes, dtype.bytes);
  if (dtype.name == "bool") return bits != 0;
  if (absl::StartsWith(dtype.name, "uint")) return bits;
  const int unused_bits = 64 - 8 * dtype.bytes;
  return static_cast<int64_t>(bits << unused_bits) >> unused_bits;
}

std::string ValueText(const Dtype& dtype, const Value& value) {
  if (const auto* real = std::get_if<double>(&value)) {
    return RealText(*real, dtype.bytes);
  }
  if (const auto* complex = std::get_if<std::complex<double>>(&value)) {
    const std::string imaginary = RealText(complex->imag(), dtype.bytes / 2);
    const bool has_sign = imaginary[0] == '-' || imaginary[0] == '+';
    return absl::StrCat(RealText(complex->real(), dtype.bytes / 2),
                        has_sign ? "" : "+", imaginary, "j");
  }
  if (const auto* flag = std::get_if<bool>(&value)) {
    return *flag ? "true" : "false";
  }
  if (const auto* whole = std::get_if<int64_t>(&value)) {
    return absl::StrCat(*whole);
  }
  return absl::StrCat(std::get<uint64_t>(value));
}

std::vector<int64_t> StoredSizes(const pb::Tensor& tensor) {
  std::vector<int64_t> sizes(tensor.sizes().begin(), tensor.sizes().end());
  for (int i = 0; i < std::min(tensor.sizes_size(), tensor.strides_size());
       ++i) {
    if (tensor.strides(i) == 0) sizes[i] = std::min<int64_t>(sizes[i], 1);
  }
  return sizes;
}

absl::StatusOr<uint64_t> StoredBytes(const TraceReader& trace,
                                     const pb::Tensor& tensor) {
  const Dtype* dtype = FindDtype(tensor.dtype());
  if (dtype == nullptr) {
    return absl::UnimplementedError(
        absl::StrCat("its dtype ", tensor.dtype(), " is unknown"));
  }
  uint64_t bytes = dtype->bytes;
  for (const int64_t size : StoredSizes(tensor)) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes)) {
      return absl::DataLossError("its sizes are impossible");
    }
  }
  if (bytes == 0) return bytes;
  if (tensor.blob() == 0) {
    return absl::NotFoundError("its values were not saved");
  }
  NANHOUND_ASSIGN_OR_RETURN(const uint64_t saved,
                            trace.BlobBytes(tensor.blob()));
  if (saved != bytes) {
    return absl::DataLossError(absl::StrCat(
        "its sizes call for ", bytes, " bytes, but ", saved, " were saved"));
  }
  return bytes;
}

absl::StatusOr<TensorValues> TensorValues::Read(const TraceReader& trace,
                                                const pb::Tensor& tensor) {
  NANHOUND_ASSIGN_OR_RETURN(const uint64_t bytes, StoredBytes(trace, tensor));
  TensorValues values;
  values.dtype_ = FindDtype(tensor.dtype());
  values.conjugate_ = tensor.conjugate();
  values.negative_ = tensor.negative();
  values.bytes_.resize(bytes);
  if (bytes > 0) {
    NANHOUND_RETURN_IF_ERROR(
        trace.ReadBlob(tensor.blob(), absl::MakeSpan(values.bytes_)));
  }
  return values;
}

Value TensorValues::operator[](size_t index) const {
  Value value = DecodeValue(*dtype_, bytes_.data() + index * dtype_->bytes);
  if (auto* complex = std::get_if<std::complex<double>>(&value)) {
    if (conjugate_) *complex = std::conj(*complex);
    if (negative_) *complex = -*complex;
  } else if (auto* real = std::get_if<double>(&value)) {
    if (negative_) *real = -*real;
  } else if (auto* whole = std::get_if<int64_t>(&value)) {
    if (negative_) *whole = 0 - static_cast<uint64_t>(*whole);
  }
  return value;
}

}  // namespace nanhound
