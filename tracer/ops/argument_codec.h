// The tracer writes an op's arguments into a trace, and replay must get the
// same call back from it, though the trace may be damaged or from another
// version of torch. So decoding checks each value against the schema. Every
// function is thread-safe.
#ifndef NANHOUND_TRACER_OPS_ARGUMENT_CODEC_H_
#define NANHOUND_TRACER_OPS_ARGUMENT_CODEC_H_

#include <ATen/core/Tensor.h>

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "proto/trace.pb.h"
#include "tracer/ops/op_info.h"

namespace nanhound {

// "float16". Dtypes that a trace cannot hold keep LibTorch's name.
std::string DtypeName(c10::ScalarType dtype);
absl::StatusOr<c10::ScalarType> ParseDtype(absl::string_view name);

// Whether `argument` is a ScalarType, which an IValue holds as an integer.
bool IsDtypeArgument(const c10::Argument& argument);

// Encodes all but real tensors, which belong to a slice's storages: the caller
// fills those in.
pb::Argument EncodeArgument(const c10::Argument& argument,
                            const c10::IValue& value);

struct DecodeHooks {
  absl::FunctionRef<absl::StatusOr<at::Tensor>(const pb::Tensor&)> tensor;
  // Maps a recorded device to the one to run on.
  absl::FunctionRef<c10::Device(c10::Device)> device;
};

// The stack for `schema`, with each argument checked against its type.
// Arguments match by name, and those that the trace lacks take their defaults.
// A generator becomes None, which is the default generator.
absl::StatusOr<Stack> DecodeArguments(const c10::FunctionSchema& schema,
                                      const pb::Op& op,
                                      const DecodeHooks& hooks);

// The part of `tensor` that a blob holds: each dimension of stride 0 cut to one
// element, and with no pending conjugation or negation.
at::Tensor StoredElements(const at::Tensor& tensor);

// A view of `storage`, made without the dispatcher. Nothing is checked.
at::Tensor ViewOf(const c10::Storage& storage, c10::ScalarType dtype,
                  c10::IntArrayRef sizes, c10::IntArrayRef strides,
                  int64_t offset);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_OPS_ARGUMENT_CODEC_H_
