#include "tracer/ops/promoter.h"

#include <ATen/ops/ones.h>

#include <cmath>
#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/tracer/ops/op_testing.h"

namespace nanhound {
namespace {

using ::testing::ElementsAre;

at::Tensor Half(const std::vector<double>& values) {
  return Values(values, at::kHalf);
}

class PromoterTest : public testing::Test {
 protected:
  Stack RunAll(const std::string& name, const Stack& arguments) {
    const OpInfo op = FindOp(name);
    Stack stack = WithDefaults(op, arguments);
    promoted_ =
        promoter_.Run(op, &stack, [&](Stack* given) { op.Call(given); });
    return stack;
  }
  at::Tensor Run(const std::string& name, const Stack& arguments) {
    return RunAll(name, arguments).at(0).toTensor();
  }
  // {4, 90000}, of which the second is visible as Inf.
  at::Tensor Overflowed() {
    return Run("aten::mul.Tensor", {Half({2, 300}), Half({2, 300})});
  }
  std::vector<double> Wide(const at::Tensor& tensor) {
    return ValuesOf(promoter_.Widen(tensor));
  }

  Promoter promoter_;
  bool promoted_ = false;
};

TEST_F(PromoterTest, TheVisibleResultKeepsItsDtypeAndTheNextOpReadsTheShadow) {
  const at::Tensor square = Overflowed();
  EXPECT_TRUE(promoted_);
  EXPECT_EQ(square.scalar_type(), at::kHalf);
  EXPECT_THAT(ValuesOf(square), ElementsAre(4, INFINITY));
  EXPECT_THAT(ValuesOf(Run("aten::sqrt", {square})), ElementsAre(2, 300));
}

TEST_F(PromoterTest, AViewSeesItsPartOfTheShadow) {
  EXPECT_THAT(Wide(Overflowed()[1].expand({2})), ElementsAre(90000, 90000));
}

TEST_F(PromoterTest, AnotherWriterOverridesTheShadow) {
  const at::Tensor square = Overflowed();
  square[1].fill_(7);
  EXPECT_THAT(Wide(square), ElementsAre(4, 7));
}

TEST_F(PromoterTest, AShadowDoesNotKeepItsTensorAlive) {
  const auto storage = Overflowed().storage().getWeakStorageImpl();
  EXPECT_TRUE(storage.expired());
}

TEST_F(PromoterTest, AnInPlaceOpReturnsItsArgumentAndUpdatesTheShadow) {
  const at::Tensor square = Overflowed();
  const OpInfo op = FindOp("aten::mul_.Scalar");
  EXPECT_TRUE(promoter_.UpdatesShadow(op, {square, 2}));
  EXPECT_FALSE(promoter_.UpdatesShadow(op, {Half({1}), 2}));
  EXPECT_FALSE(promoter_.UpdatesShadow(FindOp("aten::zero_"), {square}));
  EXPECT_TRUE(Run("aten::mul_.Scalar", {square, 2}).is_same(square));
  EXPECT_THAT(Wide(square), ElementsAre(8, 180000));
}

TEST_F(PromoterTest, AForeachOpShadowsEachTensor) {
  const std::vector<at::Tensor> tensors = {Half({1}), Half({2})};
  EXPECT_TRUE(RunAll("aten::_foreach_mul_.Scalar", {tensors, 1e5}).empty());
  EXPECT_THAT(Wide(tensors[1]), ElementsAre(2e5));
}

TEST_F(PromoterTest, HiddenWritesHappenOnce) {
  const at::Tensor mean = Values({0}, at::kFloat);
  RunAll("aten::native_batch_norm", {Half({1, 3}).view({2, 1}),
                                     {},
                                     {},
                                     mean,
                                     Values({1}, at::kFloat),
                                     true,
                                     0.5,
                                     1e-5});
  EXPECT_THAT(ValuesOf(mean), ElementsAre(1));
}

TEST_F(PromoterTest, APromotedCastKeepsWhatItWouldRoundAway) {
  const at::Tensor cast =
      Run("aten::_to_copy", {Values({2049}, at::kFloat), at::kHalf});
  EXPECT_THAT(ValuesOf(cast), ElementsAre(2048));
  EXPECT_THAT(Wide(cast), ElementsAre(2049));
}

TEST_F(PromoterTest, ACastToFp8KeepsWhatItCannotHold) {
  for (const c10::ScalarType fp8 :
       {at::kFloat8_e4m3fn, at::kFloat8_e5m2, at::kFloat8_e4m3fnuz}) {
    const at::Tensor cast =
        Run("aten::_to_copy", {Values({17, 1e5}, at::kFloat), fp8});
    EXPECT_EQ(cast.scalar_type(), fp8);
    EXPECT_THAT(Wide(cast), ElementsAre(17, 1e5));
    cast[1].fill_(2);
    EXPECT_THAT(Wide(cast), ElementsAre(17, 2));
  }
}

TEST_F(PromoterTest, AScaledProductReadsTheShadowsOfItsFp8Matrices) {
  const at::Tensor row =
      Run("aten::_to_copy",
          {Values({1, 1000}, at::kFloat).view({1, 2}), at::kFloat8_e4m3fn});
  const at::Tensor product = Run(
      "aten::_scaled_mm", {row, Values({2, 3}, at::kFloat8_e4m3fn).view({2, 1}),
                           Values({0.5}, at::kFloat), Values({4}, at::kFloat),
                           Values({7}, at::kFloat), c10::IValue(), at::kFloat});
  EXPECT_TRUE(promoted_);
  EXPECT_THAT(ValuesOf(product.flatten()), ElementsAre(6011));
}

TEST_F(PromoterTest, ResultsKeepTheDtypeAndStridesOfThePlainOp) {
  const at::Tensor gaps = at::ones({1, 4}, at::kHalf).expand({3, 4});
  const at::Tensor columns = at::ones({4, 3}).t();
  EXPECT_EQ(Run("aten::mul.Tensor", {gaps, columns}).strides(),
            gaps.mul(columns).strides());
  EXPECT_EQ(Run("aten::complex", {Half({1}), Half({2})}).scalar_type(),
            at::kComplexHalf);
}

TEST_F(PromoterTest, MixedDtypesThatRaiseSucceedInFp32) {
  const at::Tensor dot =
      Run("aten::dot", {Half({1, 2}), Values({3, 4}, at::kFloat)});
  EXPECT_EQ(dot.scalar_type(), at::kHalf);
  EXPECT_THAT(ValuesOf(dot), ElementsAre(11));
}

TEST_F(PromoterTest, AnErrorThatFp32SharesIsThrown) {
  EXPECT_THROW(Run("aten::dot", {Half({1, 2}), Half({1})}), c10::Error);
}

TEST_F(PromoterTest, Fp32AndRandomOpsRunAsTheyAre) {
  Run("aten::neg", {Values({1}, at::kFloat)});
  EXPECT_FALSE(promoted_);
  Run("aten::normal_", {Half({1})});
  EXPECT_FALSE(promoted_);
}

TEST_F(PromoterTest, AnOpWithNoFp32KernelRunsAsItIs) {
  const OpInfo op = FindOp("aten::neg");
  Stack stack = {Half({1})};
  EXPECT_FALSE(promoter_.Run(op, &stack, [&](Stack* given) {
    TORCH_CHECK(given->front().toTensor().scalar_type() == at::kHalf);
    op.Call(given);
  }));
  EXPECT_THAT(ValuesOf(stack[0].toTensor()), ElementsAre(-1));
}

TEST_F(PromoterTest, CudnnAttentionIsNeverGivenFp32) {
  const OpInfo op = FindOp("aten::_scaled_dot_product_cudnn_attention");
  Stack stack = WithDefaults(op, {Half({1}), Half({1}), Half({1})});
  std::vector<c10::ScalarType> given;
  promoter_.Run(op, &stack, [&](Stack* arguments) {
    given.push_back(arguments->front().toTensor().scalar_type());
  });
  EXPECT_THAT(given, ElementsAre(at::kHalf));
}

TEST_F(PromoterTest, DropoutAppliesItsOneMaskToTheShadow) {
  const Stack results =
      RunAll("aten::native_dropout", {Overflowed()[1].expand({64}), 0.5, true});
  EXPECT_EQ(Wide(results[0].toTensor()),
            ValuesOf(results[1].toTensor().mul(180000)));
}

TEST_F(PromoterTest, ASparseTensorIsLeftAlone) {
  const at::Tensor sparse = Half({0, 2}).to_sparse();
  EXPECT_FALSE(promoter_.UpdatesShadow(FindOp("aten::neg_"), {sparse}));
  EXPECT_THAT(ValuesOf(Run("aten::neg", {sparse}).to_dense()),
              ElementsAre(0, -2));
}

}  // namespace
}  // namespace nanhound
