#include "tracer/ops/promoter.h"

#include <ATen/ops/where.h>

#include <algorithm>
#include <exception>
#include <utility>
#include <vector>

#include "tracer/ops/argument_codec.h"

namespace nanhound {
namespace {

// Sparse and nested tensors have no single block of elements to shadow.
bool IsLow(const at::Tensor& tensor) {
  return IsLowPrecision(tensor.scalar_type()) &&
         tensor.layout() == at::kStrided && !tensor.is_nested() &&
         tensor.has_storage();
}

bool TouchesLowPrecision(const OpInfo& op, const Stack& stack) {
  const std::vector<at::Tensor> tensors = TensorsOf(stack);
  bool low = std::any_of(tensors.begin(), tensors.end(), IsLow);
  for (size_t i = 0; i < stack.size(); ++i) {
    low |= IsDtypeArgument(op.schema().arguments()[i]) && stack[i].isInt() &&
           IsLowPrecision(stack[i].toScalarType());
  }
  return low;
}

// The argument that the op returns as this result, if it does.
std::optional<size_t> ReturnedArgument(const OpInfo& op, size_t result) {
  const c10::AliasInfo* alias = op.schema().returns()[result].alias_info();
  const auto& arguments = op.schema().arguments();
  for (size_t i = 0; alias != nullptr && i < arguments.size(); ++i) {
    const c10::AliasInfo* other = arguments[i].alias_info();
    if (other != nullptr && other->beforeSets() == alias->beforeSets()) {
      return i;
    }
  }
  return std::nullopt;
}

bool ReturnsNewTensors(const OpInfo& op) {
  for (size_t i = 0; i < op.schema().returns().size(); ++i) {
    if (!ReturnedArgument(op, i)) return true;
  }
  return false;
}

// Whether a result of the fp32 run must be copied to get the dtype or strides
// that the caller expects. Strides can differ because widening makes an
// expanded or sliced input dense, and results follow their inputs' layout.
bool DiffersOnlyInForm(const at::Tensor& wide, const at::Tensor& plain) {
  return plain.layout() == at::kStrided && !plain.is_nested() &&
         plain.is_non_overlapping_and_dense() &&
         wide.sizes() == plain.sizes() &&
         (wide.dtype() != plain.dtype() || wide.strides() != plain.strides());
}

bool Succeeds(Promoter::Call call, Stack* stack) {
  try {
    call(stack);
  } catch (const c10::OutOfMemoryError&) {
    throw;  // It says nothing of the op's dtypes.
  } catch (const std::exception&) {
    return false;
  }
  return true;
}

// For an op that refuses its mixed dtypes, there is no plain result to take
// dtypes from. Results then follow the first float argument.
Stack GuessPlainResults(const Stack& arguments, const Stack& wide_results) {
  c10::ScalarType dtype = at::kFloat;
  for (const at::Tensor& tensor : TensorsOf(arguments)) {
    if (!tensor.is_floating_point()) continue;
    dtype = tensor.scalar_type();
    break;
  }
  Stack results;
  for (const c10::IValue& result : wide_results) {
    results.push_back(MapTensors(result, [&](const at::Tensor& tensor) {
      return tensor.scalar_type() == at::kFloat ? tensor.to(dtype) : tensor;
    }));
  }
  return results;
}

}  // namespace

void MapDtypeArguments(const OpInfo& op,
                       absl::FunctionRef<c10::ScalarType(c10::ScalarType)> map,
                       Stack* stack) {
  for (size_t i = 0; i < stack->size(); ++i) {
    const c10::Argument& argument = op.schema().arguments()[i];
    c10::IValue& value = (*stack)[i];
    if (IsDtypeArgument(argument) && value.isInt()) {
      value = map(value.toScalarType());
    } else if (argument.name() == "half_to_float" &&
               map(at::kHalf) != at::kHalf) {
      value = false;
    }
  }
}

void CloneWrittenArguments(const OpInfo& op, Stack* stack) {
  for (size_t i = 0; i < stack->size(); ++i) {
    if (!op.AccessTo(i, *stack).writes) continue;
    (*stack)[i] = MapTensors(
        (*stack)[i], [](const at::Tensor& tensor) { return tensor.clone(); });
  }
}

at::Tensor DropoutWithMask(Arguments arguments, const at::Tensor& mask) {
  const double p = arguments[1].toDouble();
  const at::Tensor& input = arguments[0].toTensor();
  const at::Tensor exact = IsLow(input) ? input.to(at::kFloat) : input;
  return exact.mul(mask).mul_(p == 1 ? 0 : 1 / (1 - p)).to(input.scalar_type());
}

at::Tensor ScaledProduct(const OpInfo& op, Arguments arguments) {
  const auto tensors = [&](absl::string_view name) {
    const std::optional<size_t> index = op.Find(name);
    return index ? TensorsOf(arguments[*index]) : std::vector<at::Tensor>();
  };
  const at::Tensor& first = arguments[0].toTensor();
  const c10::ScalarType dtype =
      first.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
  at::Tensor product = first.to(dtype).mm(arguments[1].toTensor().to(dtype));
  const auto apply = [&](absl::string_view name, c10::IntArrayRef sizes) {
    const std::vector<at::Tensor> scales = tensors(name);
    TORCH_CHECK(scales.size() == 1 &&
                    (scales[0].numel() == 1 || scales[0].sizes() == sizes),
                "its scales are by block");
    product.mul_(scales[0].to(dtype));
  };
  apply("scale_a", {product.size(0), 1});
  apply("scale_b", {1, product.size(1)});
  TORCH_CHECK(tensors("scale_result").empty(), "it scales its result");
  for (const at::Tensor& bias : tensors("bias")) product.add_(bias);
  return product;
}

bool Promoter::Run(const OpInfo& op, Stack* stack, Call call) {
  const bool random = op.IsRandom(*stack);
  if (!TouchesLowPrecision(op, *stack) || !op.can_change_dtype() ||
      (random && !op.Has(OpFact::kReturnsDropoutMask))) {
    call(stack);
    return false;
  }
  Stack wide_arguments;
  for (const c10::IValue& value : *stack) {
    wide_arguments.push_back(MapTensors(
        value, [&](const at::Tensor& tensor) { return Widen(tensor); }));
  }
  MapDtypeArguments(
      op,
      [](c10::ScalarType dtype) {
        return IsLowPrecision(dtype) ? at::kFloat : dtype;
      },
      &wide_arguments);
  if (random) {  // The mask depends on the dtype, so the plain op draws it.
    call(stack);
    Store(DropoutWithMask(wide_arguments, (*stack)[1].toTensor()),
          (*stack)[0].toTensor());
    return true;
  }

  // Only the plain op knows the dtypes and strides that its caller expects.
  Stack plain;
  const bool returns_new = ReturnsNewTensors(op);
  if (returns_new) {
    plain = *stack;
    CloneWrittenArguments(op, &plain);
    if (!Succeeds(call, &plain)) plain.clear();
  }
  Stack results = wide_arguments;
  const auto call_wide = [&](Stack* arguments) {
    if (op.row().stand_in == PortableOp::kScaledProduct &&
        op.schema().overload_name().empty()) {
      *arguments = {ScaledProduct(op, *arguments)};
    } else {
      call(arguments);
    }
  };
  if (!Succeeds(call_wide, &results)) {
    call(stack);
    return false;
  }
  if (returns_new && plain.empty()) plain = GuessPlainResults(*stack, results);

  for (size_t i = 0; i < stack->size(); ++i) {
    if (op.AccessTo(i, *stack).writes) Narrow(wide_arguments[i], (*stack)[i]);
  }
  for (size_t i = 0; i < results.size(); ++i) {
    const std::optional<size_t> argument = ReturnedArgument(op, i);
    results[i] = argument ? (*stack)[*argument] : Narrow(results[i], plain[i]);
  }
  *stack = std::move(results);
  return true;
}

c10::IValue Promoter::Narrow(const c10::IValue& wide,
                             const c10::IValue& plain) {
  const std::vector<at::Tensor> visible = TensorsOf(plain);
  if (visible.size() != TensorsOf(wide).size()) return plain;
  size_t next = 0;
  return MapTensors(wide, [&](const at::Tensor& tensor) {
    const at::Tensor& target = visible[next++];
    if (IsLow(target)) {
      if (target.sizes() != tensor.sizes()) target.resize_(tensor.sizes());
      Store(tensor, target);
      return target;
    }
    // A workspace is laid out for one dtype, and its reader runs as it is.
    if (target.scalar_type() == at::kByte && target.sizes() != tensor.sizes()) {
      return target;
    }
    return DiffersOnlyInForm(tensor, target) ? target.copy_(tensor) : tensor;
  });
}

bool Promoter::UpdatesShadow(const OpInfo& op, Arguments arguments) {
  bool updates = false;
  for (size_t i = 0; op.may_write() && i < arguments.size(); ++i) {
    const Access access = op.AccessTo(i, arguments);
    if (!access.reads || !access.writes) continue;
    ForEachTensor(arguments[i], [&](const at::Tensor& tensor, int) {
      updates |= IsLow(tensor) && ShadowOf(tensor).defined();
    });
  }
  return updates;
}

at::Tensor Promoter::Widen(const at::Tensor& tensor) {
  if (!IsLow(tensor)) return tensor;
  at::Tensor wide = tensor.to(at::kFloat);
  const at::Tensor shadow = ShadowOf(tensor);
  if (!shadow.defined()) return wide;
  at::Tensor rounded = shadow.to(tensor.scalar_type());
  if (!c10::isFloat8Type(tensor.scalar_type()))
    return at::where_out(wide, rounded.eq(tensor), shadow, wide);
  // Most fp8 dtypes have no infinity, and round what they cannot hold to NaN.
  rounded = rounded.to(at::kFloat);
  const at::Tensor counts =
      rounded.eq(wide).logical_or_(rounded.isnan().logical_and_(wide.isnan()));
  return at::where_out(wide, counts, shadow, wide);
}

void Promoter::Store(const at::Tensor& wide, const at::Tensor& visible) {
  if (visible.numel() == 0) return;
  visible.copy_(wide);
  if (!ShadowOf(visible).defined()) {
    const c10::Storage& storage = visible.storage();
    const int64_t count = storage.nbytes() / visible.element_size();
    Shadow shadow{
        storage.getWeakStorageImpl(),
        ViewOf(storage, visible.scalar_type(), {count}, {1}, 0).to(at::kFloat)};
    const absl::MutexLock lock(&mutex_);
    absl::erase_if(shadows_, [](const auto& entry) {
      return entry.second.owner.expired();
    });
    shadows_.insert_or_assign(storage.unsafeGetStorageImpl(),
                              std::move(shadow));
  }
  ShadowOf(visible).copy_(wide);
}

at::Tensor Promoter::ShadowOf(const at::Tensor& tensor) {
  const absl::MutexLock lock(&mutex_);
  const auto found = shadows_.find(tensor.storage().unsafeGetStorageImpl());
  if (found == shadows_.end()) return {};
  const at::Tensor& elements = found->second.elements;
  if (static_cast<size_t>(elements.numel()) !=
      tensor.storage().nbytes() / tensor.element_size()) {
    return {};
  }
  return ViewOf(elements.storage(), at::kFloat, tensor.sizes(),
                tensor.strides(), tensor.storage_offset());
}

}  // namespace nanhound
