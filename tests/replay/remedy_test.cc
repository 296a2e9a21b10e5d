#include <cmath>
#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/replay/recorder.h"

namespace nanhound::replay {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;

at::Tensor Floats(const std::vector<double>& values) {
  return Values(values, at::kFloat);
}

class RemedyTest : public testing::Test, public Recorder {
 protected:
  std::vector<std::string> Texts() {
    const Diagnosis diagnosis = Diagnose();
    std::vector<std::string> texts;
    for (const pb::Remedy& remedy : diagnosis.remedies) {
      EXPECT_THAT(remedy.text(),
                  HasSubstr(remedy.tested() ? "Tested" : "Untested"));
      texts.push_back(remedy.text());
    }
    return texts;
  }

  void PutInTorch(int index, int user_line) {
    pb::Site& site = *op(index).mutable_site();
    site.mutable_frame()->set_file("lib/torch/nn/functional.py");
    site.mutable_source()->set_line(user_line);
  }
};

TEST_F(RemedyTest, EachRemedySaysWhatItDoesToTheFiniteResults) {
  Op("aten::sum", {Origin(pb::KIND_INF, "aten::log", {Half({0.01, 0})})});
  const Diagnosis diagnosis = Diagnose();
  std::vector<std::string> kinds;
  for (const pb::Remedy& remedy : diagnosis.remedies) {
    kinds.push_back(remedy.kind());
    // log(0.0101) against log(0.01).
    EXPECT_NEAR(remedy.finite_change(), remedy.kind() == "epsilon" ? 2e-3 : 0,
                6e-4);
  }
  EXPECT_THAT(kinds, ElementsAre("clamp", "epsilon", "mask"));
}

TEST_F(RemedyTest, AClampThatLeavesAHugeResultIsNoCure) {
  Op("aten::sum", {Origin(pb::KIND_NAN, "aten::rsqrt", {Floats({1, -0.6})})});
  EXPECT_THAT(Texts(), ElementsAre(HasSubstr("ok = x > 0")));
}

TEST_F(RemedyTest, AClampThatChangesTheOtherResultsIsNoCure) {
  Op("aten::sum", {Origin(pb::KIND_INF, "aten::log", {Floats({1e-30, 0})})});
  EXPECT_THAT(Texts(), ElementsAre(HasSubstr("ok = x > 0")));
}

TEST_F(RemedyTest, WhatLeavesTheFaultIsNotAdvised) {
  const at::Tensor x = Origin(pb::KIND_INF, "aten::log", {Floats({2, 0})});
  Op("aten::sum", {Op("aten::mul.Tensor", {x, Floats({1, NAN})})});
  EXPECT_THAT(Texts(), ElementsAre(HasSubstr("Untested")));
}

TEST_F(RemedyTest, AMaskThatComesTooLateIsMovedBeforeTheOp) {
  at::Tensor x = Origin(pb::KIND_OVERFLOW, "aten::exp", {Floats({1, 200})});
  x = Op("aten::mul.Tensor", {x, Values({1, 0}, at::kLong)});
  Op("aten::sum", {x});
  EXPECT_THAT(Texts(),
              AllOf(Contains(AllOf(HasSubstr("x.where(mask.bool(), 0)"),
                                   HasSubstr("mul is given at model.py:2"))),
                    Each(Not(HasSubstr("amax")))));
}

TEST_F(RemedyTest, ASoftmaxByHandIsShiftedAndNotClamped) {
  const at::Tensor x =
      Origin(pb::KIND_OVERFLOW, "aten::exp", {Floats({1, 99, 100})});
  Op("aten::div.Tensor", {x, Op("aten::sum", {x})});
  EXPECT_THAT(Texts(), ElementsAre(HasSubstr("amax")));
}

TEST_F(RemedyTest, AFullyMaskedRowGetsAnotherMaskConstant) {
  const at::Tensor scores =
      Op("aten::masked_fill.Scalar",
         {Half({1, 2}), Values({1, 1}, at::kBool), -INFINITY});
  Origin(pb::KIND_NAN, "aten::_softmax", {scores, 0, false});
  EXPECT_THAT(Texts(),
              ElementsAre(HasSubstr(
                  "At model.py:1, mask with "
                  "`torch.finfo(torch.float16).min` in place of -inf")));
}

TEST_F(RemedyTest, AMaskFromBeforeTheSliceIsClampedWhereItIsAdded) {
  const at::Tensor scores =
      Op("aten::add.Tensor", {Half({-20, -30}), Half({-INFINITY, -INFINITY})});
  Origin(pb::KIND_NAN, "aten::_softmax", {scores, 0, false});
  // The lowest finite value would overflow with these scores.
  EXPECT_THAT(Texts(), ElementsAre(HasSubstr("`x.clamp(min=-1e4)`")));
}

TEST_F(RemedyTest, AMaskInALaterLayerIsNotTakenForAHugeResult) {
  const at::Tensor mask = Floats({-INFINITY, -INFINITY, 0, 0}).view({2, 2});
  at::Tensor x =
      Op("aten::add.Tensor", {Floats({1, 2, 3, 4}).view({2, 2}), mask});
  x = Origin(pb::KIND_NAN, "aten::_softmax", {x, 1, false});
  Op("aten::add.Tensor", {x, mask});
  *op(2).mutable_site() = op(0).site();
  EXPECT_THAT(Texts(),
              ElementsAre(AllOf(HasSubstr("finfo"), Not(HasSubstr("But")))));
}

TEST_F(RemedyTest, AMaskConstantOfTorchsOwnIsNotToBeEdited) {
  const at::Tensor scores =
      Op("aten::masked_fill.Scalar",
         {Half({1, 2}), Values({1, 1}, at::kBool), -INFINITY});
  Origin(pb::KIND_NAN, "aten::_softmax", {scores, 0, false});
  PutInTorch(0, 7);
  PutInTorch(1, 7);
  EXPECT_THAT(Texts(), ElementsAre(AllOf(HasSubstr("At model.py:7, a row"),
                                         HasSubstr("Untested"))));
}

TEST_F(RemedyTest, OnlyWhatTheUserPassesToTorchIsClamped) {
  const at::Tensor x = Op("aten::abs", {Floats({2, 0})});
  Op("aten::sum", {Origin(pb::KIND_INF, "aten::log", {x})});
  PutInTorch(1, 7);
  EXPECT_THAT(Texts(), AllOf(Contains(HasSubstr("x.clamp(min=1e-08)")),
                             Each(HasSubstr("At model.py:7,"))));
}

TEST_F(RemedyTest, WhatTorchMakesInsideOneCallIsNot) {
  const at::Tensor x = Op("aten::abs", {Floats({2, 0})});
  Op("aten::sum", {Origin(pb::KIND_INF, "aten::log", {x})});
  PutInTorch(0, 7);
  PutInTorch(1, 7);
  EXPECT_THAT(Texts(), ElementsAre(HasSubstr("Untested")));
}

TEST_F(RemedyTest, AnEpsilonThatRoundsAwayIsRaised) {
  RecordLostEpsilon(*this);
  EXPECT_THAT(Texts(), Contains(HasSubstr("At model.py:2, raise the epsilon "
                                          "from 1e-08 to 0.0001")));
}

TEST_F(RemedyTest, ARemedyThatDisagreesWithFp32IsNotAdvised) {
  const at::Tensor x = Origin(pb::KIND_OVERFLOW, "aten::exp", {Half({1, 12})});
  Op("aten::sum", {Op("aten::log", {x})});
  EXPECT_EQ(Diagnose().fp32_cures, true);
  EXPECT_THAT(Texts(), IsEmpty());
}

TEST_F(RemedyTest, AFaultInTheBackwardPassIsCuredAtTheForwardOpsInput) {
  const at::Tensor x = Op("aten::abs", {Floats({2, 0})});
  const at::Tensor gradient = Op("aten::neg", {Floats({1, 0})});
  Origin(pb::KIND_NAN, "aten::div.Tensor", {gradient, x});
  op(1).mutable_site()->set_phase(pb::BACKWARD);
  op(2).mutable_site()->set_phase(pb::BACKWARD);
  op(2).mutable_site()->set_forward_op("aten::log");
  EXPECT_THAT(Texts(), ElementsAre(HasSubstr("clamp the input x of log"),
                                   HasSubstr("epsilon to the input x of log")));
}

TEST_F(RemedyTest, ANanInTheDataIsReplacedButAlsoToBeLookedInto) {
  Op("aten::sum", {Origin(pb::KIND_BAD_INPUT, "aten::neg", {Half({1, NAN})})});
  EXPECT_THAT(Texts(), ElementsAre(HasSubstr("nan_to_num"),
                                   HasSubstr("Check the data")));
}

TEST_F(RemedyTest, AnOverflowOfFloat32LateInARunPointsAtTheLearningRate) {
  const at::Tensor x = Values({1, 1e30}, at::kBFloat16);
  Origin(pb::KIND_OVERFLOW, "aten::mul.Tensor", {x, x});
  finding().set_step(9);
  EXPECT_THAT(Texts(), ElementsAre(HasSubstr("outgrow even float32")));
}

TEST_F(RemedyTest, Float64IsALastResortForValuesThatAreAllHuge) {
  const at::Tensor x = Floats({1e19, 3e19});
  Op("aten::sum", {Origin(pb::KIND_OVERFLOW, "aten::mul.Tensor", {x, x})});
  finding().set_step(9);
  EXPECT_THAT(Texts(), ElementsAre(HasSubstr("only postpones"),
                                   HasSubstr("lower the learning rate")));
}

TEST_F(RemedyTest, AnOriginThatFitsFloat32IsNotSaidToOutgrowIt) {
  const at::Tensor square =
      Origin(pb::KIND_OVERFLOW, "aten::mul.Tensor", {Half({300}), Half({300})});
  Op("aten::exp", {square});
  finding().set_step(9);
  EXPECT_THAT(Diagnose().reason, HasSubstr("a later op then fails"));
  EXPECT_THAT(Texts(), IsEmpty());
}

}  // namespace
}  // namespace nanhound::replay
