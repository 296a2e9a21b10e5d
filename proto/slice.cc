#include "proto/slice.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "proto/base/text.h"

namespace nanhound {
namespace {

void CollectTensors(const pb::Argument& value, int argument, int position,
                    std::vector<TensorArgument>* found) {
  if (value.has_tensor())
    found->push_back({&value.tensor(), argument, position});
  for (int i = 0; i < value.list().items_size(); ++i) {
    CollectTensors(value.list().items(i), argument, position < 0 ? i : position,
                   found);
  }
}

}  // namespace

std::vector<TensorArgument> TensorArguments(const pb::Op& op) {
  std::vector<TensorArgument> found;
  for (int i = 0; i < op.arguments_size(); ++i) {
    CollectTensors(op.arguments(i), i, -1, &found);
  }
  return found;
}

std::vector<const pb::Tensor*> AllTensors(const pb::Op& op) {
  std::vector<const pb::Tensor*> tensors;
  for (const TensorArgument& argument : TensorArguments(op)) {
    tensors.push_back(argument.tensor);
  }
  for (const pb::Tensor& load : op.loads()) tensors.push_back(&load);
  for (const pb::Output& output : op.outputs()) {
    tensors.push_back(&output.tensor());
  }
  return tensors;
}

std::vector<int64_t> StoredSizes(const pb::Tensor& tensor) {
  std::vector<int64_t> sizes(tensor.sizes().begin(), tensor.sizes().end());
  for (int i = 0; i < std::min(tensor.sizes_size(), tensor.strides_size());
       ++i) {
    if (tensor.strides(i) == 0) sizes[i] = std::min<int64_t>(sizes[i], 1);
  }
  return sizes;
}

bool IsLowDtype(absl::string_view dtype) {
  return dtype == "float16" || dtype == "bfloat16" ||
         absl::StartsWith(dtype, "float8_");
}

bool TouchesLowPrecision(const pb::Op& op) {
  return absl::c_any_of(AllTensors(op), [](const pb::Tensor* tensor) {
    return IsLowDtype(tensor->dtype());
  });
}

bool TouchesLowPrecision(const pb::Slice& slice) {
  return absl::c_any_of(
      slice.ops(), [](const pb::Op& op) { return TouchesLowPrecision(op); });
}

bool IsOnHost(const pb::Storage& storage) {
  return absl::StartsWith(storage.device(), "cpu");
}

absl::Status AboutOp(const pb::Slice& slice, int op,
                     const absl::Status& status) {
  return {status.code(), absl::StrCat("cannot replay op ", op, " (",
                                      Printable(slice.ops(op).site().op()),
                                      "): ", status.message())};
}

const pb::Tensor& TensorAt(const pb::Slice& slice,
                           const pb::Slice::Sink& sink) {
  return slice.ops(static_cast<int>(sink.op()))
      .outputs(static_cast<int>(sink.output()))
      .tensor();
}

pb::Slice OriginAlone(const pb::Slice& slice) {
  const pb::Op& origin = OriginOf(slice);
  pb::Slice alone;
  *alone.mutable_storages() = slice.storages();
  alone.set_batch_cut(slice.batch_cut());
  pb::Op* op = alone.add_ops();
  *op = origin;
  op->set_on_chain(true);
  for (const TensorArgument& argument : TensorArguments(origin)) {
    if (argument.tensor->blob() != 0) *op->add_loads() = *argument.tensor;
  }
  return alone;
}

}  // namespace nanhound
