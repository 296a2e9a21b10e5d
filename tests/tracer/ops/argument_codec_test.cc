#include "tracer/ops/argument_codec.h"

#include <ATen/ScalarOps.h>
#include <ATen/core/jit_type.h>

#include <cmath>
#include <optional>
#include <random>
#include <sstream>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "proto/dtype.h"
#include "tests/tracer/ops/op_testing.h"

namespace nanhound {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Kind = c10::TypeKind;

const at::Tensor& TheTensor() {
  static const auto* const tensor = new at::Tensor(Values({1, 2}, at::kHalf));
  return *tensor;
}

absl::StatusOr<Stack> Decode(const OpInfo& op, const pb::Op& message) {
  const auto tensor = [](const pb::Tensor&) -> absl::StatusOr<at::Tensor> {
    return TheTensor();
  };
  const auto device = [](c10::Device recorded) { return recorded; };
  return DecodeArguments(op.schema(), message, {tensor, device});
}

pb::Op Encode(const OpInfo& op, const Stack& stack) {
  pb::Op message;
  for (size_t i = 0; i < stack.size(); ++i) {
    *message.add_arguments() =
        EncodeArgument(op.schema().arguments()[i], stack[i]);
  }
  return message;
}

class RandomValues {
 public:
  explicit RandomValues(int seed) : random_(seed) {}

  // `real` tells enums from integers. Nothing if a trace cannot hold the type.
  std::optional<c10::IValue> Of(const c10::TypePtr& real,
                                const c10::TypePtr& type) {
    switch (real->kind()) {
      case Kind::OptionalType:
        if (Pick({true, false})) return c10::IValue();
        return Of(real->containedType(0), type->containedType(0));
      case Kind::ListType:
        return ListOf(real->containedType(0), type->containedType(0));
      case Kind::TensorType:
        return Pick<c10::IValue>(
            {TheTensor(), at::Tensor(),
             at::native::wrapped_scalar_tensor(Number().toScalar())});
      case Kind::NumberType:
        return Number();
      case Kind::IntType:
      case Kind::SymIntType:
        return Integer();
      case Kind::FloatType:
        return Real();
      case Kind::BoolType:
        return Pick({true, false});
      case Kind::StringType:
        return Pick({"", "floor", "größe"});
      case Kind::DeviceObjType:
        return c10::Device(Pick({"cpu", "cuda", "cuda:3"}));
      case Kind::ScalarTypeType:
        return ParseDtype(kDtypes[random_() % std::size(kDtypes)].name).value();
      case Kind::LayoutType:
        return at::kStrided;
      case Kind::MemoryFormatType:
        return Pick(
            {at::MemoryFormat::Preserve, at::MemoryFormat::ChannelsLast3d});
      default:
        return std::nullopt;
    }
  }

 private:
  template <typename T>
  T Pick(std::initializer_list<T> choices) {
    return choices.begin()[random_() % choices.size()];
  }
  int64_t Integer() { return Pick<int64_t>({0, -1, 7, INT64_MIN, INT64_MAX}); }
  double Real() {
    return Pick<double>({-0.0, 1.0, 0.1, 5e-324, -INFINITY, NAN});
  }
  c10::IValue Number() {
    return Pick<c10::IValue>(
        {Integer(), Real(), true, c10::complex<double>(Real(), 2)});
  }

  std::optional<c10::IValue> ListOf(const c10::TypePtr& real,
                                    const c10::TypePtr& type) {
    c10::impl::GenericList list(type);
    for (int count = Pick({0, 1, 3}); count > 0; --count) {
      const std::optional<c10::IValue> item = Of(real, type);
      if (!item) return std::nullopt;
      list.push_back(*item);
    }
    return list;
  }

  std::mt19937 random_;
};

// Tells apart whatever a kernel could.
std::string Describe(const c10::IValue& value) {
  std::ostringstream out;
  out << value.tagKind() << std::hexfloat << " ";
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    if (IsRealTensor(tensor)) return "a tensor";
    return tensor.defined() ? "wrapped " + Describe(tensor.item())
                            : "undefined";
  }
  if (value.isList()) {
    out << value.toList().elementType()->str();
    for (const c10::IValue& item : value.toListRef())
      out << ", " << Describe(item);
  } else if (value.isDouble()) {
    out << value.toDouble();
  } else {
    out << value;
  }
  return out.str();
}

TEST(ArgumentsTest, RandomArgumentsOfEveryOpRoundTrip) {
  const std::vector<OpInfo> ops = AllAtenOps();
  for (int seed = 0; seed < 5; ++seed) {
    RandomValues values(seed);
    size_t tried = 0;
    for (const OpInfo& op : ops) {
      Stack stack;
      for (const c10::Argument& argument : op.schema().arguments()) {
        if (auto value = values.Of(argument.real_type(), argument.type()))
          stack.push_back(*value);
      }
      if (stack.size() != op.schema().arguments().size()) continue;
      ++tried;
      SCOPED_TRACE(testing::Message()
                   << "seed " << seed << ", " << op.schema());
      pb::Op message;
      ASSERT_TRUE(
          message.ParseFromString(Encode(op, stack).SerializeAsString()));
      const absl::StatusOr<Stack> decoded = Decode(op, message);
      ASSERT_EQ(decoded.status(), absl::OkStatus());
      for (size_t i = 0; i < stack.size(); ++i) {
        ASSERT_EQ(Describe((*decoded)[i]), Describe(stack[i]));
      }
    }
    EXPECT_GT(tried, ops.size() * 9 / 10);
  }
}

TEST(ArgumentsTest, EveryDtypeOfATraceHasItsNameAndSize) {
  for (const Dtype& dtype : kDtypes) {
    const c10::ScalarType parsed = ParseDtype(dtype.name).value();
    EXPECT_EQ(DtypeName(parsed), dtype.name);
    EXPECT_EQ(c10::elementSize(parsed), dtype.bytes);
  }
  EXPECT_FALSE(ParseDtype(DtypeName(at::kQInt8)).ok());
}

TEST(ArgumentsTest, AWrappedNumberStillPromotesLikeAScalar) {
  const OpInfo op = FindOp("aten::mul.Tensor");
  Stack stack =
      Decode(op,
             Encode(op, {TheTensor(), at::native::wrapped_scalar_tensor(2.5)}))
          .value();
  stack[0] = TheTensor()[0];
  op.Call(&stack);
  EXPECT_EQ(stack[0].toTensor().scalar_type(), at::kHalf);
}

TEST(ArgumentsTest, AMissingArgumentTakesItsDefaultOrIsAnError) {
  const OpInfo op = FindOp("aten::add.Tensor");
  EXPECT_EQ(
      Decode(op, Encode(op, {TheTensor(), TheTensor()})).value()[2].toInt(), 1);
  EXPECT_THAT(
      std::string(Decode(op, Encode(op, {TheTensor()})).status().message()),
      HasSubstr("'other' of aten::add: it is missing"));
}

TEST(ArgumentsTest, AValueOfAnotherTypeIsRefused) {
  const OpInfo op = FindOp("aten::full");
  const pb::Op valid =
      Encode(op, WithDefaults(op, {std::vector<int64_t>{2}, 1}));
  ASSERT_TRUE(Decode(op, valid).ok());
  const auto refused = [&](int index, auto change) {
    pb::Op message = valid;
    change(*message.mutable_arguments(index));
    return !Decode(op, message).ok();
  };
  EXPECT_TRUE(refused(0, [](pb::Argument& size) { size.set_integer(2); }));
  EXPECT_TRUE(refused(0, [](pb::Argument& size) { size.clear_value(); }));
  EXPECT_TRUE(refused(0, [](pb::Argument& size) {
    size.mutable_list()->add_items()->set_real(1);
  }));
  EXPECT_TRUE(refused(1, [](pb::Argument& fill) { fill.mutable_tensor(); }));
  EXPECT_TRUE(refused(1, [](pb::Argument& fill) { fill.mutable_list(); }));
  EXPECT_TRUE(
      refused(1, [](pb::Argument& fill) { fill.set_unsupported("Object"); }));
  EXPECT_TRUE(refused(2, [](pb::Argument& dtype) { dtype.set_integer(100); }));
  EXPECT_TRUE(
      refused(3, [](pb::Argument& layout) { layout.set_layout("Sparse"); }));
  EXPECT_TRUE(
      refused(4, [](pb::Argument& device) { device.set_device("cuda:x"); }));
}

TEST(ArgumentsTest, StoredElementsHoldABroadcastOnceAndUnnegated) {
  const at::Tensor stored =
      StoredElements(TheTensor().expand({3, 2})._neg_view());
  EXPECT_THAT(stored.sizes().vec(), ElementsAre(1, 2));
  EXPECT_THAT(ValuesOf(stored), ElementsAre(1, 2));
}

}  // namespace
}  // namespace nanhound
