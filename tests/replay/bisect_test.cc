#include <cmath>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/replay/recorder.h"

namespace nanhound::replay {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;

std::vector<int> Lines(const pb::Bisection& bisection) {
  std::vector<int> lines;
  for (const pb::Site& site : bisection.fix().fp32_sites())
    lines.push_back(site.frame().line());
  return lines;
}

class BisectTest : public testing::Test, public Recorder {};

TEST_F(BisectTest, AnOverflowNeedsItsOriginAndItsReader) {
  RecordOverflow(*this);
  const pb::Bisection bisection = Bisect();
  EXPECT_TRUE(bisection.verified());
  EXPECT_THAT(Lines(bisection), ElementsAre(2, 3));
  EXPECT_FALSE(Cures({2}));
  EXPECT_FALSE(Cures({3}));
  EXPECT_THAT(bisection.advice(),
              Contains(HasSubstr("At model.py:2, compute mul in float32")));
}

TEST_F(BisectTest, OpsBetweenTheDivergenceAndTheOriginAreLeftOut) {
  RecordLostEpsilon(*this);
  EXPECT_THAT(Lines(Bisect()), ElementsAre(2, 4));
}

TEST_F(BisectTest, TwoSitesAreFoundAmongHundreds) {
  at::Tensor x = Half({1, 300});
  for (int i = 0; i < 200; ++i) x = Op("aten::neg", {x});
  x = Op("aten::sqrt", {Origin(pb::KIND_OVERFLOW, "aten::mul.Tensor", {x, x})});
  for (int i = 0; i < 200; ++i) x = Op("aten::neg", {x});
  EXPECT_THAT(Lines(Bisect()), ElementsAre(201, 202));
}

TEST_F(BisectTest, AFiniteButWrongResultIsNoCure) {
  const at::Tensor gradient = Half({1e-4});
  at::Tensor x = Op("aten::mul.Tensor", {gradient, gradient});
  x = Op("aten::add.Tensor", {Op("aten::sqrt", {x}), Wrapped(1e-8)});
  Origin(pb::KIND_INF, "aten::div.Tensor", {gradient, x});
  EXPECT_FALSE(Cures({3, 4}));  // The update is then 10000 rather than 1.
  EXPECT_THAT(Lines(Bisect()), ElementsAre(1, 2));
}

TEST_F(BisectTest, AnOverflowThatStillVanishesIsNoCure) {
  const at::Tensor x = Half({1, 300});
  Op("aten::sum", {Op("aten::rsqrt", {Origin(pb::KIND_OVERFLOW,
                                             "aten::mul.Tensor", {x, x})})});
  EXPECT_FALSE(Cures({1}));  // Though the sum is off by only 0.3%.
  EXPECT_THAT(Lines(Bisect()), ElementsAre(1, 2));
}

TEST_F(BisectTest, AMaskThatOverflowsToMinusInfinityNeedsNoFix) {
  at::Tensor x = Op("aten::add.Tensor", {Half({1, -100}), Half({0, -65504})});
  x = Op("aten::_softmax", {x, 0, false});
  x = Origin(pb::KIND_OVERFLOW, "aten::mul.Tensor", {x, Wrapped(1e5)});
  Op("aten::sum", {Op("aten::sqrt", {x})});
  EXPECT_THAT(Lines(Bisect()), ElementsAre(3, 4));
}

TEST_F(BisectTest, OnlyAMarginAddsSitesThatKeepTheOriginsInputsAccurate) {
  at::Tensor p = Op("aten::sigmoid", {Half({0, 9})});
  p = Op("aten::rsub.Scalar", {p, 1});
  p = Op("aten::mul.Tensor", {p, Wrapped(7e-4)});  // A subnormal, 30% off.
  Op("aten::sum", {Origin(pb::KIND_INF, "aten::log", {p})});
  EXPECT_THAT(Lines(Bisect()), ElementsAre(1, 2));
  const pb::Bisection bisection = Bisect({}, /*margin=*/true);
  EXPECT_THAT(Lines(bisection), ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(bisection.reason(), HasSubstr("origin's inputs"));
}

// 0: a gradient, `raw` / 1e4. 1 to 4: Adam's first update, with no eps.
void RecordUpdate(Recorder& recorder, const at::Tensor& raw) {
  const at::Tensor gradient =
      recorder.Op("aten::mul.Tensor", {raw, Wrapped(1e-4)});
  at::Tensor x = recorder.Op("aten::mul.Tensor", {gradient, gradient});
  x = recorder.Op("aten::sqrt", {x});
  x = recorder.Op("aten::add.Tensor", {x, Wrapped(1e-8)});
  recorder.Origin(pb::KIND_INF, "aten::div.Tensor", {gradient, x});
  for (int index = 1; index <= 4; ++index) {
    recorder.op(index).mutable_site()->set_phase(pb::OPTIMIZER);
  }
}

TEST_F(BisectTest, NoiseInAGradientIsNoPartOfAFaultInTheOptimizer) {
  RecordUpdate(*this, Half({1, 2e-4}));
  EXPECT_THAT(Lines(Bisect()), AllOf(Contains(2), Not(Contains(1))));
}

TEST_F(BisectTest, AGradientThatIsLostAltogetherIs) {
  RecordUpdate(*this, Half({2e-4, 2e-4}));
  EXPECT_THAT(Lines(Bisect()), Contains(1));
}

TEST_F(BisectTest, ABackwardOpIsFixedAtItsForwardOp) {
  RecordOverflow(*this);
  for (const int index : {1, 2}) {
    pb::Site* site = op(index).mutable_site();
    site->set_phase(pb::BACKWARD);
    site->set_forward_op("aten::pow");
    site->mutable_frame()->set_line(7);
    site->set_module("norm");
  }
  const pb::Bisection bisection = Bisect();
  ASSERT_THAT(Lines(bisection), ElementsAre(7));
  EXPECT_EQ(bisection.fix().fp32_sites(0).op(), "aten::pow");
  EXPECT_THAT(bisection.advice()[0], HasSubstr("Keep norm in float32"));
}

TEST_F(BisectTest, TheSitesOfAnEarlierFixAreKept) {
  RecordOverflow(*this);
  pb::Fix from;
  *from.add_fp32_sites() = op(1).site();
  *from.add_fp32_sites() = op(1).site();
  from.mutable_fp32_sites(1)->mutable_frame()->set_line(99);
  EXPECT_THAT(Lines(Bisect(from)), ElementsAre(2, 99, 3));
}

TEST_F(BisectTest, ASliceThatIsTooShortGivesAnUnverifiedGuess) {
  Origin(pb::KIND_OVERFLOW, "aten::mul.Tensor", {Half({300}), Half({300})});
  slice().set_chain_cut(true);
  const pb::Bisection bisection = Bisect();
  EXPECT_FALSE(bisection.verified());
  EXPECT_THAT(Lines(bisection), ElementsAre(1));
}

TEST_F(BisectTest, AdviceUnderAutocastTurnsItOff) {
  RecordOverflow(*this);
  op(1).set_autocast(true);
  EXPECT_THAT(Bisect().advice()[0], HasSubstr("enabled=False"));
}

TEST_F(BisectTest, AFaultOfEveryPrecisionGetsNoSite) {
  Origin(pb::KIND_NAN, "aten::_softmax",
         {Half({-INFINITY, -INFINITY}), 0, false});
  const pb::Bisection bisection = Bisect();
  EXPECT_FALSE(bisection.verified());
  EXPECT_TRUE(bisection.has_fp32_cures() && !bisection.fp32_cures());
  EXPECT_THAT(Lines(bisection), IsEmpty());
}

TEST_F(BisectTest, OpsThatOnlyPassFloat32OnNeedNoChangeOfTheirOwn) {
  RecordOverflow(*this);
  op(1).mutable_site()->set_module("module.block.square");
  op(2).mutable_site()->set_module("module.block");
  const pb::Fix fix = Bisect().fix();
  EXPECT_EQ(fix.fp32_sites_size(), 2);
  EXPECT_THAT(fix.plain().fp32_modules(), ElementsAre("block.square"));
  EXPECT_THAT(fix.plain().edits(), IsEmpty());
}

TEST_F(BisectTest, AnOpBetweenLayersIsFixedAtTheLayerThatFeedsIt) {
  RecordOverflow(*this);
  op(0).mutable_site()->set_module("block.up");
  op(1).mutable_site()->set_module("block");
  EXPECT_THAT(Bisect().fix().plain().fp32_modules(), ElementsAre("block.up"));
}

TEST_F(BisectTest, AnOpThatRefusesMixedDtypesIsFixedAtItsOwnModule) {
  const at::Tensor x = Op("aten::neg", {Half({300, 1})});
  Op("aten::sqrt", {Origin(pb::KIND_OVERFLOW, "aten::dot", {x, x})});
  op(0).mutable_site()->set_module("block.up");
  op(1).mutable_site()->set_module("block");
  EXPECT_THAT(Bisect().fix().plain().fp32_modules(), ElementsAre("block"));
}

TEST_F(BisectTest, AnOverflowingGradientNeedsItsParameterInFloat32) {
  RecordOverflow(*this);
  finding().mutable_site()->set_phase(pb::BACKWARD);
  EXPECT_THAT(Bisect().advice(), Contains(HasSubstr("parameters in float32")));
}

}  // namespace
}  // namespace nanhound::replay
