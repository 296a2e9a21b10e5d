#include "replay/op_call.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/native_batch_norm_backward.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tracer/ops/index_bounds.h"
#include "tracer/ops/promoter.h"

namespace nanhound::replay {
namespace {

// An op's arguments by name. One that the op lacks is None.
class Named {
 public:
  Named(const OpInfo& op, const Stack& stack) : op_(op), stack_(stack) {}

  c10::IValue operator[](absl::string_view name) const {
    const std::optional<size_t> index = op_.Find(name);
    return index ? stack_[*index] : c10::IValue();
  }
  at::Tensor Tensor(absl::string_view name) const {
    return Optional(name).value_or(at::Tensor());
  }
  std::optional<at::Tensor> Optional(absl::string_view name) const {
    return (*this)[name].toOptional<at::Tensor>();
  }

 private:
  const OpInfo& op_;
  const Stack& stack_;
};

Stack ToStack(const std::tuple<at::Tensor, at::Tensor, at::Tensor>& results) {
  return {std::get<0>(results), std::get<1>(results), std::get<2>(results)};
}

Stack StandIn(const OpInfo& op, const Stack& stack) {
  const Named in(op, stack);
  const PortableOp portable = op.row().stand_in;
  if (portable == PortableOp::kScaledProduct) return {ScaledProduct(op, stack)};
  if (portable == PortableOp::kBatchNorm) {
    return ToStack(at::native_batch_norm(
        in.Tensor("input"), in.Optional("weight"), in.Optional("bias"),
        in.Optional("running_mean"), in.Optional("running_var"),
        in["training"].toBool(), in["exponential_average_factor"].toDouble(),
        in["epsilon"].toDouble()));
  }
  if (portable == PortableOp::kBatchNormBackward) {
    return ToStack(at::native_batch_norm_backward(
        in.Tensor("grad_output"), in.Tensor("input"), in.Optional("weight"),
        in.Optional("running_mean"), in.Optional("running_var"),
        in.Optional("save_mean"), in.Optional("save_var"), /*train=*/true,
        in["epsilon"].toDouble(), {true, true, true}));
  }
  if (portable == PortableOp::kConvolution) {
    return {at::convolution(in.Tensor("self"), in.Tensor("weight"),
                            std::nullopt, in["stride"].toIntVector(),
                            in["padding"].toIntVector(),
                            in["dilation"].toIntVector(), /*transposed=*/false,
                            {0}, in["groups"].toInt())};
  }
  const at::Tensor query = in.Tensor("query");
  const at::Tensor key = in.Tensor("key");
  return {at::scaled_dot_product_attention(
      query, key, in.Tensor("value"), in.Optional("attn_bias"),
      in["dropout_p"].toDouble(), in["is_causal"].toBool(),
      in["scale"].toOptional<double>(),
      /*enable_gqa=*/query.size(1) != key.size(1))};
}

void CheckIndices(const OpInfo& op, const Stack& stack) {
  for (const IndexBounds& bounds : IndexBoundsOf(op, stack)) {
    const at::Tensor indices =
        bounds.indices.to(at::kCPU, at::kLong).contiguous();
    const int64_t* data = indices.const_data_ptr<int64_t>();
    for (int64_t i = 0; i < indices.numel(); ++i) {
      if (data[i] >= bounds.low && data[i] < bounds.high) continue;
      if (data[i] == bounds.ignored) continue;
      throw BadIndexError(
          absl::StrCat("index ", data[i], ", at position ", i, " of '",
                       op.schema().arguments()[bounds.argument].name(),
                       "', is outside [", bounds.low, ", ", bounds.high, ")"));
    }
  }
}

void CallKernel(const OpInfo& op, Stack* stack) {
  const bool stands_in = HasStandIn(op);
  if (stands_in || op.Has(OpFact::kTrustsDtype)) {
    const at::Tensor& first = stack->front().toTensor();
    const c10::ScalarType dtype = first.scalar_type();
    const bool wrong_dtype = op.Has(OpFact::kTrustsDtype) &&
                             dtype != at::kHalf && dtype != at::kBFloat16;
    const bool lacks_kernel = op.row().stand_in == PortableOp::kScaledProduct
                                  ? !c10::isFloat8Type(dtype)
                                  : first.is_cpu() || wrong_dtype;
    if (stands_in && lacks_kernel) {
      *stack = StandIn(op, *stack);
      return;
    }
    TORCH_CHECK(!wrong_dtype, "it takes only float16 and bfloat16");
  }
  op.Call(stack);
}

// Calls `call` on converted tensors, and carries its writes back.
void CallConverted(const OpInfo& op,
                   absl::FunctionRef<at::Tensor(const at::Tensor&)> convert,
                   absl::FunctionRef<void(Stack*)> call, Stack* stack) {
  Stack converted;
  for (const c10::IValue& value : *stack) {
    converted.push_back(MapTensors(value, convert));
  }
  Stack results = converted;
  call(&results);
  for (size_t i = 0; i < stack->size(); ++i) {
    if (!op.AccessTo(i, *stack).writes) continue;
    const std::vector<at::Tensor> from = TensorsOf(converted[i]);
    const std::vector<at::Tensor> to = TensorsOf((*stack)[i]);
    for (size_t j = 0; j < to.size(); ++j) {
      if (to[j].sizes() != from[j].sizes()) to[j].resize_(from[j].sizes());
      to[j].copy_(from[j]);
    }
  }
  *stack = std::move(results);
}

void CallInFloat(const OpInfo& op, Stack* stack) {
  MapDtypeArguments(
      op,
      [](c10::ScalarType dtype) {
        return c10::isFloatingType(dtype) ? at::kFloat : dtype;
      },
      stack);
  CallConverted(
      op,
      [](const at::Tensor& tensor) {
        return tensor.is_floating_point() ? tensor.to(at::kFloat) : tensor;
      },
      [&](Stack* wide) { CallKernel(op, wide); }, stack);
}

void CallOrRetry(const OpInfo& op, bool retry_in_fp32, Stack* stack) {
  if (!retry_in_fp32) {
    CallKernel(op, stack);
    return;
  }
  Stack results = *stack;
  try {
    CallKernel(op, &results);
    *stack = std::move(results);
  } catch (const std::exception&) {  // Not every library throws c10::Error.
    CallInFloat(op, stack);
  }
}

}  // namespace

bool HasStandIn(const OpInfo& op) {
  return op.schema().overload_name().empty() &&
         op.row().stand_in != PortableOp::kNone;
}

void CallOp(const OpInfo& op, const CallOptions& options, Stack* stack) {
  if (options.portable && HasStandIn(op)) {
    *stack = StandIn(op, *stack);
    return;
  }
  const Asserts asserts = HowItAsserts(op);
  if (asserts == Asserts::kOnIndices) CheckIndices(op, *stack);
  const auto call = [&](Stack* arguments) {
    CallOrRetry(op, options.retry_in_fp32, arguments);
  };
  const auto call_on_host = [&](Stack* arguments) {
    CallConverted(
        op, [](const at::Tensor& tensor) { return tensor.cpu(); }, call,
        arguments);
  };
  if (options.on_host || op.Has(OpFact::kOnlyChecks)) {
    return call_on_host(stack);
  }
  const std::vector<at::Tensor> tensors = TensorsOf(*stack);
  if (asserts == Asserts::kOnValues && !tensors.empty() &&
      !tensors.front().is_cpu()) {
    // A failed assert destroys the CUDA context. Try the op on the CPU first,
    // where it only raises.
    Stack trial = *stack;
    CloneWrittenArguments(op, &trial);
    call_on_host(&trial);
  }
  call(stack);
}

}  // namespace nanhound::replay
