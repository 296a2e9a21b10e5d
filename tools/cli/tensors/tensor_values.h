// The command shows and exports saved tensors, but does not link LibTorch.
// These read a blob's elements without it. A trace may be damaged, so each blob
// is checked against its tensor's dtype and sizes.
#ifndef NANHOUND_TOOLS_CLI_TENSORS_TENSOR_VALUES_H_
#define NANHOUND_TOOLS_CLI_TENSORS_TENSOR_VALUES_H_

#include <complex>
#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "proto/dtype.h"
#include "proto/io/trace_reader.h"
#include "proto/slice.h"
#include "proto/trace.pb.h"

namespace nanhound {

using Value =
    std::variant<bool, int64_t, uint64_t, double, std::complex<double>>;

// One little-endian element of `dtype`, which must come from FindDtype().
Value DecodeValue(const Dtype& dtype, const char* bytes);

// With enough digits to tell it from its neighbours in `dtype`.
std::string ValueText(const Dtype& dtype, const Value& value);

// The size of a tensor's blob. Fails unless the values were saved, and the
// blob agrees with the tensor's dtype and sizes.
absl::StatusOr<uint64_t> StoredBytes(const TraceReader& trace,
                                     const pb::Tensor& tensor);

// The elements of a saved tensor, row-major over StoredSizes().
class TensorValues {
 public:
  static absl::StatusOr<TensorValues> Read(const TraceReader& trace,
                                           const pb::Tensor& tensor);

  const Dtype& dtype() const { return *dtype_; }
  absl::string_view bytes() const { return bytes_; }
  size_t size() const { return bytes_.size() / dtype_->bytes; }

  // With the tensor's conjugate and negative bits applied.
  Value operator[](size_t index) const;

 private:
  const Dtype* dtype_ = nullptr;
  std::string bytes_;
  bool conjugate_ = false;
  bool negative_ = false;
};

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_TENSORS_TENSOR_VALUES_H_
