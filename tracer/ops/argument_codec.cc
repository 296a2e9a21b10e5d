#include "tracer/ops/argument_codec.h"

#include <ATen/ScalarOps.h>
#include <ATen/core/jit_type.h>

#include <exception>
#include <utility>

#include "absl/strings/str_cat.h"
#include "proto/base/status_macros.h"
#include "proto/base/text.h"

namespace nanhound {
namespace {

template <typename Enum>
struct Named {
  Enum value;
  absl::string_view name;
};

constexpr Named<c10::ScalarType> kDtypeNames[] = {
    {at::kBool, "bool"},
    {at::kByte, "uint8"},
    {at::kChar, "int8"},
    {at::kUInt16, "uint16"},
    {at::kShort, "int16"},
    {at::kUInt32, "uint32"},
    {at::kInt, "int32"},
    {at::kUInt64, "uint64"},
    {at::kLong, "int64"},
    {at::kFloat8_e4m3fn, "float8_e4m3fn"},
    {at::kFloat8_e4m3fnuz, "float8_e4m3fnuz"},
    {at::kFloat8_e5m2, "float8_e5m2"},
    {at::kFloat8_e5m2fnuz, "float8_e5m2fnuz"},
    {at::kFloat8_e8m0fnu, "float8_e8m0fnu"},
    {at::kHalf, "float16"},
    {at::kBFloat16, "bfloat16"},
    {at::kFloat, "float32"},
    {at::kDouble, "float64"},
    {at::kComplexHalf, "complex32"},
    {at::kComplexFloat, "complex64"},
    {at::kComplexDouble, "complex128"},
};

constexpr Named<c10::Layout> kLayoutNames[] = {{at::kStrided, "strided"}};

constexpr Named<c10::MemoryFormat> kMemoryFormatNames[] = {
    {c10::MemoryFormat::Contiguous, "contiguous_format"},
    {c10::MemoryFormat::Preserve, "preserve_format"},
    {c10::MemoryFormat::ChannelsLast, "channels_last"},
    {c10::MemoryFormat::ChannelsLast3d, "channels_last_3d"},
};

template <typename Enum, size_t kCount>
std::string NameIn(const Named<Enum> (&names)[kCount], Enum value) {
  for (const auto& entry : names) {
    if (entry.value == value) return absl::StrCat(entry.name);
  }
  return c10::str(value);
}

template <typename Enum, size_t kCount>
absl::StatusOr<Enum> ParseIn(const Named<Enum> (&names)[kCount],
                             absl::string_view name) {
  for (const auto& entry : names) {
    if (entry.name == name) return entry.value;
  }
  return absl::InvalidArgumentError(
      absl::StrCat("'", Printable(name), "' is not supported"));
}

template <typename T>
absl::StatusOr<c10::IValue> Boxed(absl::StatusOr<T> value) {
  if (!value.ok()) return value.status();
  return c10::IValue(*std::move(value));
}

c10::TypePtr WithoutOptional(const c10::TypePtr& type) {
  const auto optional = type->cast<c10::OptionalType>();
  return optional ? optional->getElementType() : type;
}

void Encode(c10::TypeKind kind, const c10::IValue& value, pb::Argument* out) {
  if (value.isNone()) return;
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    if (!tensor.defined()) {
      out->set_undefined_tensor(true);
    } else if (IsRealTensor(tensor)) {
      out->mutable_tensor();
    } else {
      Encode(c10::TypeKind::NumberType, tensor.item(), out);
      out->set_wrapped_number(true);
    }
  } else if (value.isList()) {
    pb::Argument::List* list = out->mutable_list();
    for (const c10::IValue& item : value.toListRef()) {
      Encode(kind, item, list->add_items());
    }
  } else if (kind == c10::TypeKind::ScalarTypeType) {
    out->set_dtype(DtypeName(value.toScalarType()));
  } else if (kind == c10::TypeKind::LayoutType) {
    out->set_layout(NameIn(kLayoutNames, value.toLayout()));
  } else if (kind == c10::TypeKind::MemoryFormatType) {
    out->set_memory_format(NameIn(kMemoryFormatNames, value.toMemoryFormat()));
  } else if (value.isBool()) {
    out->set_boolean(value.toBool());
  } else if (value.isInt()) {
    out->set_integer(value.toInt());
  } else if (value.isDouble()) {
    out->set_real(value.toDouble());
  } else if (value.isComplexDouble()) {
    out->mutable_complex()->set_real(value.toComplexDouble().real());
    out->mutable_complex()->set_imaginary(value.toComplexDouble().imag());
  } else if (value.isString()) {
    out->set_text(ValidUtf8(value.toStringRef()));
  } else if (value.isDevice()) {
    out->set_device(value.toDevice().str());
  } else if (value.isGenerator()) {
    out->set_generator(true);
  } else {
    out->set_unsupported(value.tagKind());
  }
}

absl::StatusOr<c10::IValue> Decode(const c10::TypePtr& real_type,
                                   const c10::TypePtr& type,
                                   const pb::Argument& in,
                                   const DecodeHooks& hooks);

absl::StatusOr<c10::IValue> DecodeList(const c10::TypePtr& type,
                                       const pb::Argument::List& in,
                                       const DecodeHooks& hooks) {
  const auto list_type = WithoutOptional(type)->cast<c10::ListType>();
  if (!list_type) return absl::InvalidArgumentError("it cannot be a list");
  const c10::TypePtr& item_type = list_type->getElementType();
  c10::impl::GenericList list(item_type);
  for (const pb::Argument& item : in.items()) {
    NANHOUND_ASSIGN_OR_RETURN(c10::IValue value,
                              Decode(item_type, item_type, item, hooks));
    list.push_back(std::move(value));
  }
  return c10::IValue(list);
}

absl::StatusOr<c10::IValue> DecodeUnchecked(const c10::TypePtr& type,
                                            const pb::Argument& in,
                                            const DecodeHooks& hooks) {
  switch (in.value_case()) {
    case pb::Argument::kTensor:
      return Boxed(hooks.tensor(in.tensor()));
    case pb::Argument::kUndefinedTensor:
      return c10::IValue(at::Tensor());
    case pb::Argument::kBoolean:
      return c10::IValue(in.boolean());
    case pb::Argument::kInteger:
      return c10::IValue(in.integer());
    case pb::Argument::kReal:
      return c10::IValue(in.real());
    case pb::Argument::kComplex:
      return c10::IValue(
          c10::complex<double>(in.complex().real(), in.complex().imaginary()));
    case pb::Argument::kText:
      return c10::IValue(in.text());
    case pb::Argument::kList:
      return DecodeList(type, in.list(), hooks);
    case pb::Argument::kDevice:
      return c10::IValue(hooks.device(c10::Device(in.device())));
    case pb::Argument::kDtype:
      return Boxed(ParseDtype(in.dtype()));
    case pb::Argument::kLayout:
      return Boxed(ParseIn(kLayoutNames, in.layout()));
    case pb::Argument::kMemoryFormat:
      return Boxed(ParseIn(kMemoryFormatNames, in.memory_format()));
    case pb::Argument::kGraphValue:
      return absl::InvalidArgumentError("it is a value of a compiled graph");
    case pb::Argument::kUnsupported:
      return absl::UnimplementedError(
          absl::StrCat("a trace cannot hold a ", Printable(in.unsupported())));
    case pb::Argument::kGenerator:
    case pb::Argument::VALUE_NOT_SET:
      break;
  }
  return c10::IValue();
}

// `real_type` tells enums from integers; `type` is what the IValue must have.
absl::StatusOr<c10::IValue> Decode(const c10::TypePtr& real_type,
                                   const c10::TypePtr& type,
                                   const pb::Argument& in,
                                   const DecodeHooks& hooks) {
  NANHOUND_ASSIGN_OR_RETURN(c10::IValue value,
                            DecodeUnchecked(type, in, hooks));
  if (in.wrapped_number() && value.isScalar()) {
    value = at::native::wrapped_scalar_tensor(value.toScalar());
  }
  // Kernels index tables by these enums, so a bare integer will not do.
  const c10::TypeKind kind = WithoutOptional(real_type)->kind();
  const bool wrong_enum =
      (kind == c10::TypeKind::ScalarTypeType && !in.has_dtype()) ||
      (kind == c10::TypeKind::LayoutType && !in.has_layout()) ||
      (kind == c10::TypeKind::MemoryFormatType && !in.has_memory_format());
  const c10::TypeKind wanted = WithoutOptional(type)->kind();
  const bool fits =
      value.isTensor()
          ? wanted == c10::TypeKind::TensorType
          : value.isList() || value.type()->isSubtypeOf(*type) ||
                (value.isBool() && wanted == c10::TypeKind::NumberType);
  if (!fits || (wrong_enum && !value.isNone())) {
    return absl::InvalidArgumentError(
        absl::StrCat("it is not of type ", real_type->str()));
  }
  return value;
}

absl::StatusOr<c10::IValue> DecodeNamed(const c10::Argument& argument,
                                        const pb::Op& op,
                                        const DecodeHooks& hooks) {
  for (const pb::Argument& in : op.arguments()) {
    if (in.name() != argument.name()) continue;
    try {
      return Decode(argument.real_type(), argument.type(), in, hooks);
    } catch (const c10::Error& error) {
      return absl::InvalidArgumentError(
          Printable(error.what_without_backtrace()));
    }
  }
  if (const auto& fallback = argument.default_value()) return *fallback;
  return absl::InvalidArgumentError("it is missing");
}

}  // namespace

std::string DtypeName(c10::ScalarType dtype) {
  return NameIn(kDtypeNames, dtype);
}

absl::StatusOr<c10::ScalarType> ParseDtype(absl::string_view name) {
  return ParseIn(kDtypeNames, name);
}

bool IsDtypeArgument(const c10::Argument& argument) {
  return WithoutOptional(argument.real_type())->kind() ==
         c10::TypeKind::ScalarTypeType;
}

pb::Argument EncodeArgument(const c10::Argument& argument,
                            const c10::IValue& value) {
  pb::Argument out;
  out.set_name(argument.name());
  Encode(WithoutOptional(argument.real_type())->kind(), value, &out);
  return out;
}

absl::StatusOr<Stack> DecodeArguments(const c10::FunctionSchema& schema,
                                      const pb::Op& op,
                                      const DecodeHooks& hooks) {
  Stack stack;
  for (const c10::Argument& argument : schema.arguments()) {
    absl::StatusOr<c10::IValue> value = DecodeNamed(argument, op, hooks);
    if (!value.ok()) {
      return absl::Status(
          value.status().code(),
          absl::StrCat("argument '", argument.name(), "' of ", schema.name(),
                       ": ", value.status().message()));
    }
    stack.push_back(*std::move(value));
  }
  return stack;
}

at::Tensor StoredElements(const at::Tensor& tensor) {
  std::vector<int64_t> sizes = tensor.sizes().vec();
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (tensor.stride(i) == 0 && sizes[i] > 1) sizes[i] = 1;
  }
  return ViewOf(tensor.storage(), tensor.scalar_type(), sizes, tensor.strides(),
                tensor.storage_offset());
}

at::Tensor ViewOf(const c10::Storage& storage, c10::ScalarType dtype,
                  c10::IntArrayRef sizes, c10::IntArrayRef strides,
                  int64_t offset) {
  const c10::DispatchKeySet keys(
      c10::computeDispatchKey(dtype, at::kStrided, storage.device()));
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(storage), keys, c10::scalarTypeToTypeMeta(dtype));
  view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return view;
}

}  // namespace nanhound
