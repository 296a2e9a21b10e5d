#include <ATen/Context.h>

#include <cmath>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/replay/recorder.h"

namespace nanhound::replay {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::HasSubstr;

class VerdictTest : public testing::Test, public Recorder {
 protected:
  void RecordLogOfZero(c10::ScalarType dtype) {
    Op("aten::sum",
       {Origin(pb::KIND_INF, "aten::log", {Values({1, 0}, dtype)})});
  }
};

TEST_F(VerdictTest, AnOverflowDivergesAtItsOrigin) {
  RecordOverflow(*this);
  const Diagnosis diagnosis = Diagnose();
  EXPECT_EQ(diagnosis.mismatch, "");
  EXPECT_EQ(diagnosis.verdict, Verdict::kOverflow);
  EXPECT_EQ(diagnosis.fp32_cures, true);
  EXPECT_EQ(diagnosis.bf16_suffices, true);
  EXPECT_EQ(diagnosis.divergence, 1);
  EXPECT_THAT(diagnosis.reason, HasSubstr("90000"));
  EXPECT_EQ(diagnosis.runs[kRecordedRun].ops[1].pos_inf, 1);
  EXPECT_EQ(diagnosis.runs[kReferenceRun].ops[1].max_abs, 90000);
}

TEST_F(VerdictTest, TheOriginIsComparedElementByElement) {
  RecordOverflow(*this);
  const OriginCheck origin = Diagnose({"fp64"}).origin;
  EXPECT_TRUE(origin.bit_exact);
  EXPECT_EQ(origin.elements, 3);
  EXPECT_EQ(origin.diverging, 1);
  ASSERT_EQ(origin.examples.size(), 1);
  EXPECT_THAT(origin.examples[0].index, ElementsAre(1));
  EXPECT_THAT(origin.examples[0].inputs,
              ElementsAre(FieldsAre("self", 300), FieldsAre("other", 300)));
  EXPECT_THAT(origin.examples[0].results,
              ElementsAre(FieldsAre("recorded", INFINITY),
                          FieldsAre("fp32", 90000), FieldsAre("fp64", 90000)));
}

TEST_F(VerdictTest, APartOfABatchIsShownAndCheckedAsPartOfTheWhole) {
  RecordOverflow(*this);
  slice().set_batch_cut(true);
  op(1).mutable_outputs(0)->mutable_tensor()->add_whole_sizes(30);
  op(1).mutable_outputs(0)->mutable_tensor()->add_start(9);
  op(3).mutable_outputs(0)->mutable_tensor()->mutable_census()->set_nan(1);
  const Diagnosis diagnosis = Diagnose();
  EXPECT_EQ(diagnosis.mismatch, "");
  EXPECT_THAT(diagnosis.origin.sizes, ElementsAre(30));
  EXPECT_THAT(diagnosis.origin.examples.at(0).index, ElementsAre(10));
}

TEST_F(VerdictTest, AnEpsilonThatRoundsToZeroDivergesUpstream) {
  RecordLostEpsilon(*this);
  const Diagnosis diagnosis = Diagnose();
  EXPECT_EQ(diagnosis.verdict, Verdict::kRounding);
  EXPECT_EQ(diagnosis.fp32_cures, true);
  EXPECT_EQ(diagnosis.divergence, 1);
  EXPECT_EQ(diagnosis.runs[kRecordedRun].ops[1].flushed_to_zero, 1);
  EXPECT_EQ(diagnosis.origin.diverging, 0);
}

TEST_F(VerdictTest, Bf16DoesNotSufficeWhereAProbabilityRoundsToOne) {
  at::Tensor p = Op("aten::sigmoid", {Half({0, 10})});
  p = Op("aten::rsub.Scalar", {p, 1});
  Op("aten::sum", {Origin(pb::KIND_INF, "aten::log", {p})});
  const Diagnosis diagnosis = Diagnose();
  EXPECT_EQ(diagnosis.divergence, 0);
  EXPECT_EQ(diagnosis.bf16_suffices, false);
}

TEST_F(VerdictTest, APoleIsBadInEveryPrecision) {
  RecordLogOfZero(at::kHalf);
  const Diagnosis diagnosis = Diagnose();
  EXPECT_TRUE(diagnosis.reproduced());
  EXPECT_EQ(diagnosis.verdict, Verdict::kEveryPrecision);
  EXPECT_EQ(diagnosis.fp32_cures, false);
  EXPECT_EQ(diagnosis.divergence, std::nullopt);
}

TEST_F(VerdictTest, MissingAncestorsLeaveTheCureUnknown) {
  RecordLogOfZero(at::kHalf);
  slice().set_ancestors_cut(true);
  const Diagnosis diagnosis = Diagnose();
  EXPECT_EQ(diagnosis.fp32_cures, std::nullopt);
  EXPECT_THAT(diagnosis.reason, HasSubstr("missing"));
}

TEST_F(VerdictTest, AnFp32SliceIsNotCuredEvenIfItWasCut) {
  RecordLogOfZero(at::kFloat);
  slice().set_ancestors_cut(true);
  EXPECT_EQ(Diagnose().fp32_cures, false);
}

TEST_F(VerdictTest, AnFp32RecordingIsComparedWithFp16) {
  const at::Tensor x = Values({2, 300}, at::kFloat);
  Origin(pb::KIND_FP16_RANGE, "aten::mul.Tensor", {x, x});
  const Diagnosis diagnosis = Diagnose();
  EXPECT_EQ(diagnosis.verdict, Verdict::kOverflow);
  EXPECT_EQ(diagnosis.origin.compared, "fp16");
  EXPECT_EQ(diagnosis.origin.diverging, 1);
  EXPECT_EQ(diagnosis.runs.back().ops[0].dtype, "float16");
}

TEST_F(VerdictTest, AnOverflowOfFp8IsCuredByAWiderPrecision) {
  const at::Tensor cast =
      Origin(pb::KIND_OVERFLOW, "aten::_to_copy",
             {Values({2, 1e5}, at::kFloat)}, {{"dtype", at::kFloat8_e5m2}});
  Op("aten::sum", {Op("aten::_to_copy", {cast}, {{"dtype", at::kFloat}})});
  const Diagnosis diagnosis = Diagnose();
  EXPECT_EQ(diagnosis.fp32_cures, true);
  EXPECT_EQ(diagnosis.bf16_suffices, true);
  EXPECT_THAT(diagnosis.reason, HasSubstr("float8_e5m2 ends at 57344"));
  EXPECT_TRUE(Cures({1, 2}));
  EXPECT_FALSE(Cures({1}));
}

TEST_F(VerdictTest, ASliceCanBeRunInFp8) {
  RecordOverflow(*this);
  const RunResult run = Diagnose({"fp8_e5m2"}).runs.back();
  ASSERT_EQ(run.ops.size(), 4);
  EXPECT_EQ(run.ops[0].dtype, "float8_e5m2");
  EXPECT_EQ(run.ops[0].max_abs, 320);  // 300, with two bits of mantissa.
}

TEST_F(VerdictTest, ALoadedNanCameInWithTheData) {
  Op("aten::sum", {Origin(pb::KIND_BAD_INPUT, "aten::neg", {Half({1, NAN})})});
  slice().set_ancestors_cut(true);
  const Diagnosis diagnosis = Diagnose();
  EXPECT_TRUE(diagnosis.reproduced());
  EXPECT_EQ(diagnosis.verdict, Verdict::kData);
  EXPECT_EQ(diagnosis.fp32_cures, false);
}

TEST_F(VerdictTest, AnAssertReproducesFromItsBadIndexAlone) {
  Origin(pb::KIND_OP_ERROR, "aten::embedding",
         {Half({1, 2, 3, 4}).view({2, 2}), Values({1, 2}, at::kLong)});
  op(0).mutable_loads(0)->clear_blob();
  op(0).mutable_arguments(0)->mutable_tensor()->clear_blob();
  slice().set_inputs_lost(true);
  finding().mutable_damage()->set_type(pb::Damage::DEVICE_ASSERT);
  PretendGpu();
  const Diagnosis diagnosis = Diagnose();
  EXPECT_EQ(diagnosis.mismatch, "");
  EXPECT_EQ(diagnosis.fp32_cures, false);
  EXPECT_THAT(diagnosis.reason, HasSubstr("index 2, at position 1"));
  EXPECT_NE(diagnosis.origin.skipped, "");
}

TEST_F(VerdictTest, AnIndexCastFromNanIsCuredWithItsOrigin) {
  const at::Tensor spread = Op("aten::add.Tensor", {Half({0}), Wrapped(1e-8)});
  const at::Tensor nan =
      Origin(pb::KIND_NAN, "aten::div.Tensor", {Half({0}), spread});
  const at::Tensor index = Op("aten::_to_copy", {nan}, {{"dtype", at::kLong}});
  Op("aten::embedding", {Half({1, 2}).view({2, 1}), index});
  const Diagnosis diagnosis = Diagnose();
  EXPECT_EQ(diagnosis.mismatch, "");
  EXPECT_EQ(diagnosis.fp32_cures, true);
  EXPECT_EQ(diagnosis.divergence, 0);
}

TEST_F(VerdictTest, AnOpThatRunsOnlyInOneDtypeHasMixedDtypes) {
  Origin(pb::KIND_OP_ERROR, "aten::dot",
         {Half({1, 2}), Values({1, 2}, at::kFloat)});
  const Diagnosis diagnosis = Diagnose();
  EXPECT_TRUE(diagnosis.reproduced());
  EXPECT_EQ(diagnosis.verdict, Verdict::kMixedDtypes);
  EXPECT_EQ(diagnosis.fp32_cures, true);
  EXPECT_EQ(diagnosis.bf16_suffices, false);
}

TEST_F(VerdictTest, AShapeErrorIsBadInEveryPrecision) {
  Origin(pb::KIND_OP_ERROR, "aten::dot", {Half({1, 2}), Half({1})});
  const Diagnosis diagnosis = Diagnose();
  EXPECT_EQ(diagnosis.verdict, Verdict::kEveryPrecision);
  EXPECT_EQ(diagnosis.fp32_cures, false);
}

TEST_F(VerdictTest, AVanishedOverflowThatFp32SharesIsNotCured) {
  const at::Tensor x = Values({1e30}, at::kBFloat16);
  Op("aten::rsqrt", {Origin(pb::KIND_OVERFLOW, "aten::mul.Tensor", {x, x})});
  EXPECT_EQ(Diagnose().fp32_cures, false);
}

TEST_F(VerdictTest, AChainCutAtTheOverflowIsTooShortToTell) {
  Origin(pb::KIND_OVERFLOW, "aten::mul.Tensor", {Half({300}), Half({300})});
  slice().set_chain_cut(true);
  const Diagnosis diagnosis = Diagnose();
  EXPECT_EQ(diagnosis.verdict, Verdict::kOverflow);
  EXPECT_EQ(diagnosis.fp32_cures, std::nullopt);
  EXPECT_THAT(diagnosis.reason, HasSubstr("too short"));
}

TEST_F(VerdictTest, AChainCutAtAPoleIsNotTakenForAMask) {
  Origin(pb::KIND_INF, "aten::log", {Half({0})});
  slice().set_chain_cut(true);
  EXPECT_EQ(Diagnose().fp32_cures, false);
}

TEST_F(VerdictTest, AnOriginWithAnotherPatternDoesNotReproduce) {
  const at::Tensor x = Op("aten::neg", {Half({300, 1})});
  Op("aten::mul.Tensor", {x.flip(0), x.flip(0)});
  Op("aten::sum", {Origin(pb::KIND_OVERFLOW, "aten::mul.Tensor", {x, x})});
  op(2).mutable_outputs(0)->mutable_tensor()->set_blob(
      op(1).outputs(0).tensor().blob());
  const Diagnosis diagnosis = Diagnose();
  EXPECT_THAT(diagnosis.mismatch, HasSubstr("2 of 2 elements"));
  EXPECT_EQ(diagnosis.fp32_cures, std::nullopt);
  EXPECT_EQ(diagnosis.verdict, Verdict::kUnknown);
}

TEST_F(VerdictTest, AnOriginWithOtherBitsSaysHowFarOffItIs) {
  Op("aten::neg", {Half({-INFINITY, -5})});
  Origin(pb::KIND_OVERFLOW, "aten::mul.Tensor",
         {Half({300, 2}), Half({300, 2})});
  op(1).mutable_outputs(0)->mutable_tensor()->set_blob(
      op(0).outputs(0).tensor().blob());
  const OriginCheck origin = Diagnose().origin;
  EXPECT_FALSE(origin.bit_exact);
  EXPECT_NEAR(origin.error_from_recording.value_or(-1), 0.2, 1e-6);
}

TEST_F(VerdictTest, AnOriginWithOtherNonFiniteValuesIsWhollyOff) {
  Op("aten::neg", {Half({NAN, -4})});
  Origin(pb::KIND_OVERFLOW, "aten::mul.Tensor",
         {Half({300, 2}), Half({300, 2})});
  op(1).mutable_outputs(0)->mutable_tensor()->set_blob(
      op(0).outputs(0).tensor().blob());
  EXPECT_EQ(Diagnose().origin.error_from_recording, 1);
}

TEST_F(VerdictTest, AnOriginWithNoSavedOutputHasNoError) {
  Origin(pb::KIND_OVERFLOW, "aten::mul.Tensor",
         {Half({300, 2}), Half({300, 2})});
  op(0).mutable_outputs(0)->mutable_tensor()->clear_blob();
  EXPECT_EQ(Diagnose().origin.error_from_recording, std::nullopt);
}

TEST_F(VerdictTest, TheRecordedSettingsChooseTheKernels) {
  RecordOverflow(*this);
  auto& settings = *finding().mutable_environment()->mutable_settings();
  settings["deterministic"] = settings["cudnn_deterministic"] =
      settings["allow_fp16_accumulation"] = "true";
  EXPECT_TRUE(Diagnose().reproduced());
  at::Context& context = at::globalContext();
  EXPECT_TRUE(context.deterministicAlgorithms());
  EXPECT_TRUE(context.deterministicCuDNN());
  EXPECT_TRUE(context.allowFP16AccumulationCuBLAS());
  context.setDeterministicAlgorithms(false, false);
  context.setDeterministicCuDNN(false);
  context.setAllowFP16AccumulationCuBLAS(false);
}

TEST_F(VerdictTest, ASliceThatMissesItsSinkDoesNotReproduce) {
  RecordOverflow(*this);
  op(3).mutable_outputs(0)->mutable_tensor()->mutable_census()->set_nan(1);
  EXPECT_THAT(Diagnose().mismatch, HasSubstr("ends with other"));
}

TEST_F(VerdictTest, AnErrorThatIsNotRaisedDoesNotReproduce) {
  RecordOverflow(*this);
  op(3).set_error("it failed");
  EXPECT_THAT(Diagnose().mismatch, HasSubstr("does not raise"));
}

}  // namespace
}  // namespace nanhound::replay
