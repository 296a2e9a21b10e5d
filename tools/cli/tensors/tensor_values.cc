#include "tools/cli/tensors/tensor_values.h"

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Float8_e4m3fn.h>
#include <torch/headeronly/util/Float8_e4m3fnuz.h>
#include <torch/headeronly/util/Float8_e5m2.h>
#include <torch/headeronly/util/Float8_e5m2fnuz.h>
#include <torch/headeronly/util/Float8_e8m0fnu.h>
#include <torch/headeronly/util/Half.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/types/span.h"
#include "proto/base/status_macros.h"
#include "proto/print/phrases.h"

namespace nanhound {
namespace {

static_assert(std::endian::native == std::endian::little);

template <typename Stored, typename Wide>
Value Decode(const char* bytes) {
  std::array<char, sizeof(Stored)> aligned;
  std::copy_n(bytes, aligned.size(), aligned.begin());
  return static_cast<Wide>(std::bit_cast<Stored>(aligned));
}

template <typename Part>
Value DecodeComplex(const char* bytes) {
  return std::complex<double>(
      std::get<double>(Decode<Part, double>(bytes)),
      std::get<double>(Decode<Part, double>(bytes + sizeof(Part))));
}

struct Decoder {
  absl::string_view dtype;
  Value (*decode)(const char* bytes);
};

// One for each of kDtypes, in its order. c10's types are header-only.
constexpr Decoder kDecoders[] = {
    {"bool", Decode<uint8_t, bool>},
    {"uint8", Decode<uint8_t, uint64_t>},
    {"int8", Decode<int8_t, int64_t>},
    {"uint16", Decode<uint16_t, uint64_t>},
    {"int16", Decode<int16_t, int64_t>},
    {"uint32", Decode<uint32_t, uint64_t>},
    {"int32", Decode<int32_t, int64_t>},
    {"uint64", Decode<uint64_t, uint64_t>},
    {"int64", Decode<int64_t, int64_t>},
    {"float8_e4m3fn", Decode<c10::Float8_e4m3fn, double>},
    {"float8_e4m3fnuz", Decode<c10::Float8_e4m3fnuz, double>},
    {"float8_e5m2", Decode<c10::Float8_e5m2, double>},
    {"float8_e5m2fnuz", Decode<c10::Float8_e5m2fnuz, double>},
    {"float8_e8m0fnu", Decode<c10::Float8_e8m0fnu, double>},
    {"float16", Decode<c10::Half, double>},
    {"bfloat16", Decode<c10::BFloat16, double>},
    {"float32", Decode<float, double>},
    {"float64", Decode<double, double>},
    {"complex32", DecodeComplex<c10::Half>},
    {"complex64", DecodeComplex<float>},
    {"complex128", DecodeComplex<double>},
};
static_assert(std::ranges::equal(kDecoders, kDtypes, {}, &Decoder::dtype,
                                 &Dtype::name));

std::string RealText(double value, int size) {
  if (!std::isfinite(value)) return Number(value);
  return absl::StrFormat("%.*g", size == 8 ? 17 : size == 4 ? 9 : 5, value);
}

}  // namespace

Value DecodeValue(const Dtype& dtype, const char* bytes) {
  return kDecoders[&dtype - kDtypes].decode(bytes);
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
