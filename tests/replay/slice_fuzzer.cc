// Takes its input as a slice, checks it, and decodes its arguments against
// schemas that between them have every type. It writes through every view, so
// AddressSanitizer sees one that the check should have refused.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string>
#include <vector>

#include "absl/algorithm/container.h"
#include "proto/slice.h"
#include "replay/slice_check.h"
#include "tracer/ops/argument_codec.h"

namespace nanhound::replay {
namespace {

constexpr uint64_t kMaxBytes = 1 << 16;

const std::vector<c10::FunctionSchema>& Schemas() {
  static const auto* const schemas = [] {
    auto* all = new std::vector<c10::FunctionSchema>;
    for (const c10::OperatorName& name :
         std::vector<c10::OperatorName>{{"aten::_to_copy", ""},
                                        {"aten::index_put_", ""},
                                        {"aten::cat", ""},
                                        {"aten::div", "Tensor_mode"},
                                        {"aten::convolution_backward", ""},
                                        {"aten::_foreach_add_", "ScalarList"},
                                        {"aten::normal_", ""},
                                        {"aten::full", ""},
                                        {"aten::sum", "dim_IntList"}}) {
      all->push_back(
          c10::Dispatcher::singleton()
              .findSchemaOrThrow(name.name.c_str(), name.overload_name.c_str())
              .schema());
    }
    return all;
  }();
  return *schemas;
}

absl::StatusOr<at::Tensor> View(const pb::Tensor& tensor,
                                const Extent& extent) {
  if (extent.end - extent.begin > static_cast<int64_t>(kMaxBytes)) {
    return absl::ResourceExhaustedError("");
  }
  const c10::ScalarType dtype = ParseDtype(tensor.dtype()).value();
  const auto bytes = static_cast<int64_t>(c10::elementSize(dtype));
  const std::vector<int64_t> sizes(tensor.sizes().begin(),
                                   tensor.sizes().end());
  const std::vector<int64_t> strides(tensor.strides().begin(),
                                     tensor.strides().end());
  const bool empty = absl::c_linear_search(sizes, 0);
  const at::Tensor view = ViewOf(
      at::empty({extent.end - extent.begin}, at::kByte).storage(), dtype, sizes,
      strides, empty ? 0 : tensor.offset() - extent.begin / bytes);
  if (empty) return view;
  int64_t last = 0;
  for (size_t i = 0; i < sizes.size(); ++i) last += (sizes[i] - 1) * strides[i];
  volatile char* data = static_cast<char*>(view.data_ptr());
  data[0] = 0;
  data[(last + 1) * bytes - 1] = 0;
  return view;
}

void Fuzz(const pb::Slice& slice) {
  const absl::StatusOr<SliceLayout> layout =
      CheckSlice(slice, [](uint64_t blob) { return blob % kMaxBytes; });
  if (!layout.ok()) return;
  const auto tensor = [&](const pb::Tensor& recorded) {
    return View(recorded, layout->storages[recorded.storage()]);
  };
  const auto device = [](c10::Device recorded) { return recorded; };
  for (const pb::Op& op : slice.ops()) {
    for (const pb::Tensor* recorded : AllTensors(op))
      tensor(*recorded).IgnoreError();
    for (const c10::FunctionSchema& schema : Schemas()) {
      const absl::StatusOr<Stack> stack =
          DecodeArguments(schema, op, {tensor, device});
      if (stack.ok() && stack->size() != schema.arguments().size())
        std::abort();
    }
  }
}

}  // namespace
}  // namespace nanhound::replay

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const google::protobuf::LogSilencer quiet;
  nanhound::pb::Slice slice;
  if (slice.ParseFromArray(data, static_cast<int>(size)))
    nanhound::replay::Fuzz(slice);
  return 0;
}
