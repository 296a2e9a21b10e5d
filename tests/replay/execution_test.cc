#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randn.h>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "replay/loaded_slice.h"
#include "tests/replay/recorder.h"

namespace nanhound::replay {
namespace {

using ::testing::HasSubstr;

class ExecutionTest : public testing::Test, public Recorder {
 protected:
  // Ends the slice with the sum of `tensor`, and expects it in each precision.
  void ExpectSum(const at::Tensor& tensor, double tolerance = 0) {
    const double sum =
        Origin(pb::KIND_NAN, "aten::sum", {tensor}).abs().item().toDouble();
    if (gpu_) PretendGpu();
    const Diagnosis diagnosis = Diagnose({"bf16", "fp64"});
    EXPECT_EQ(diagnosis.mismatch, "");
    EXPECT_EQ(diagnosis.device_differs, gpu_);
    for (const RunResult& run : diagnosis.runs) {
      ASSERT_FALSE(run.failure.has_value())
          << run.name << testing::PrintToString(diagnosis.notes);
      EXPECT_NEAR(run.sinks[0].max_abs, sum, tolerance * sum) << run.name;
    }
  }

  // Passes the last op off as the CUDA-only op that does the same.
  void AsCudaOp(const std::string& name,
                const std::map<std::string, std::string>& renamed = {}) {
    pb::Op& last = op(slice().ops_size() - 1);
    last.mutable_site()->set_op(name);
    for (pb::Argument& argument : *last.mutable_arguments()) {
      if (renamed.contains(argument.name()))
        argument.set_name(renamed.at(argument.name()));
    }
    gpu_ = true;
  }

  void AddFlag(const std::string& name) {
    pb::Argument* flag = op(slice().ops_size() - 1).add_arguments();
    flag->set_name(name);
    flag->set_boolean(false);
  }

  std::string Refusal() {
    return std::string(TryDiagnose().status().message());
  }

  bool gpu_ = false;
};

TEST_F(ExecutionTest, AWriteThroughAViewReachesItsBase) {
  const at::Tensor base = Op("aten::neg", {Half({1, 2, 3, 4, 5, 6})});
  Op("aten::mul_.Tensor", {base.view({2, 3}).t()[1], Wrapped(10)});
  ExpectSum(base);
}

TEST_F(ExecutionTest, AShadowFollowsAnInPlaceWriteThroughAView) {
  const at::Tensor base = Op("aten::neg", {Half({1, 300, 3})});
  Origin(pb::KIND_OVERFLOW, "aten::mul_.Tensor",
         {base.slice(0, 1, 2), Wrapped(1000)});
  Op("aten::sum", {Op("aten::div.Tensor", {base, Wrapped(1000)})});
  EXPECT_NEAR(Diagnose().runs[kReferenceRun].sinks[0].max_abs, 300.004, 1e-3);
  EXPECT_TRUE(Cures({2, 3}));
}

TEST_F(ExecutionTest, LoadsKeepStridesOffsetsAndBroadcasts) {
  const at::Tensor data = at::ones({100, 100}, at::kHalf).cumsum(1);
  ExpectSum(Op("aten::mul.Tensor", {data.slice(0, 90, 92).slice(1, 0, 6, 2).t(),
                                    Half({1, 2}).expand({3, 2})}));
}

TEST_F(ExecutionTest, AConjugateViewStaysConjugate) {
  const at::Tensor z =
      Values({1, 2}, at::kComplexFloat).mul(c10::complex<double>(0, 1));
  Origin(pb::KIND_NAN, "aten::mul.Tensor", {z.conj(), z});
  EXPECT_TRUE(Diagnose().origin.bit_exact);
}

TEST_F(ExecutionTest, AnOutArgumentIsResized) {
  ExpectSum(
      Op("aten::add.out", {Half({1, 2}), Half({3, 4})}, {{"out", Half({})}}));
}

TEST_F(ExecutionTest, AForeachOpWritesEachOfItsTensors) {
  const std::vector<at::Tensor> tensors = {Half({1, 2}), Half({3})};
  Op("aten::_foreach_mul_.Scalar", {tensors, 4});
  ExpectSum(Op("aten::cat", {tensors}));
}

TEST_F(ExecutionTest, DropoutKeepsItsMaskInEveryPrecision) {
  const at::Tensor powers = Half({1, 2, 4, 8, 16, 32, 64});
  ResetGenerator(at::kCPU, "");
  Op("aten::native_dropout", {powers, 0.5, true});
  ExpectSum(Op("aten::native_dropout", {powers, 0.5, true}));
}

TEST_F(ExecutionTest, DropoutOnTheChainPassesTheCureOn) {
  const at::Tensor x = at::ones({64}, at::kHalf).mul(300);
  at::Tensor y = Origin(pb::KIND_OVERFLOW, "aten::mul.Tensor", {x, x});
  y = Op("aten::native_dropout", {y, 0.5, true});
  Op("aten::mean", {Op("aten::div.Tensor", {y, x})});
  EXPECT_EQ(Diagnose().fp32_cures, true);
  EXPECT_FALSE(Cures({1, 3}));
  EXPECT_TRUE(Cures({1, 2, 3}));
}

TEST_F(ExecutionTest, ARandomOpIsNotDrawnAgain) {
  ExpectSum(Op("aten::bernoulli_.float", {at::ones({200}, at::kHalf), 0.5}));
}

TEST_F(ExecutionTest, ARandomOriginIsDrawnFromItsRecordedState) {
  const at::Generator& generator = at::detail::getDefaultCPUGenerator();
  at::randn({7});
  const at::Tensor state = generator.get_state();
  Origin(pb::KIND_OVERFLOW, "aten::normal_",
         {at::ones({64}, at::kHalf), 0.0, 6e4});
  op(0).set_generator_state(state.const_data_ptr(), state.nbytes());
  const Diagnosis diagnosis = Diagnose();
  EXPECT_EQ(diagnosis.mismatch, "");
  EXPECT_TRUE(diagnosis.origin.bit_exact);
}

TEST_F(ExecutionTest, AFactoryOfAGpuTraceRunsOnTheCpu) {
  const at::Tensor full =
      Op("aten::full", {std::vector<int64_t>{3}, 2}, {{"dtype", at::kHalf}});
  op(0).mutable_arguments(4)->set_device("cuda:3");
  op(0).mutable_arguments(5)->set_boolean(true);  // pin_memory
  gpu_ = true;
  ExpectSum(full);
}

TEST_F(ExecutionTest, DtypesThatOnlyAGpuTakesRunThroughFp32) {
  const at::Tensor x = Op("aten::neg", {Half({1, 2})});
  const at::Tensor p = Op("aten::_softmax", {x.to(at::kFloat), 0, false});
  op(1).clear_loads();
  *op(1).mutable_arguments(0)->mutable_tensor() = op(0).outputs(0).tensor();
  op(1).mutable_arguments(2)->set_boolean(true);  // half_to_float
  gpu_ = true;
  ExpectSum(p.slice(0, 0, 1), 0.01);
}

TEST_F(ExecutionTest, CudnnBatchNormHasAStandIn) {
  const auto floats = [] { return Values({1, 2}, at::kFloat); };
  const at::Tensor mean = floats();
  Op("aten::native_batch_norm", {Half({1, 2, 3, 8}).view({2, 2}), floats(),
                                 floats(), mean, floats(), true, 0.5, 1e-5});
  AsCudaOp("aten::cudnn_batch_norm",
           {{"momentum", "exponential_average_factor"}, {"eps", "epsilon"}});
  ExpectSum(mean);
}

TEST_F(ExecutionTest, CudnnBatchNormBackwardHasAStandIn) {
  const auto floats = [] { return Values({1, 2}, at::kFloat); };
  const at::Tensor grad =
      Op("aten::native_batch_norm_backward",
         {Half({4, 1, 2, 3}).view({2, 2}), Half({1, 2, 3, 8}).view({2, 2}),
          floats(), floats(), floats(), floats(), floats(), true, 1e-5,
          c10::List<bool>({true, true, true})});
  AsCudaOp("aten::cudnn_batch_norm_backward", {{"grad_out", "grad_output"},
                                               {"save_invstd", "save_var"},
                                               {"eps", "epsilon"}});
  pb::Argument* reserve = op(0).add_arguments();
  reserve->set_name("reserveSpace");
  reserve->set_undefined_tensor(true);
  ExpectSum(grad, 0.01);
}

TEST_F(ExecutionTest, CudnnConvolutionHasAStandIn) {
  using Ints = std::vector<int64_t>;
  const at::Tensor out =
      Op("aten::convolution",
         {at::ones({1, 1, 5, 5}, at::kHalf), at::ones({1, 1, 3, 3}, at::kHalf),
          c10::IValue(), Ints{2, 2}, Ints{1, 1}, Ints{1, 1}, false, Ints{0, 0},
          1});
  AsCudaOp("aten::cudnn_convolution", {{"input", "self"}});
  for (const char* flag : {"benchmark", "deterministic", "allow_tf32"})
    AddFlag(flag);
  ExpectSum(out);
}

TEST_F(ExecutionTest, FusedAttentionHasAStandInButIsNotPromoted) {
  const at::Tensor x = at::randn({1, 2, 4, 8}).abs().to(at::kHalf);
  const at::Tensor out = Op("aten::_scaled_dot_product_flash_attention_for_cpu",
                            {x, x, x, 0.0, true});
  AsCudaOp("aten::_scaled_dot_product_cudnn_attention",
           {{"attn_mask", "attn_bias"}});
  AddFlag("compute_log_sumexp");
  ExpectSum(out, 0.02);
  EXPECT_THAT(Diagnose().notes,
              testing::ElementsAre(HasSubstr("no fp32 kernel")));
}

TEST_F(ExecutionTest, AnAuxiliaryOutputMayHaveAnotherShape) {
  const at::Tensor out =
      Op("aten::native_layer_norm", {Half({1, 3, 2, 6}).view({2, 2}),
                                     std::vector<int64_t>{2},
                                     {},
                                     Half({1, 1}),
                                     0.0});
  op(0).mutable_outputs(1)->mutable_tensor()->set_sizes(0, 1);
  op(0).mutable_outputs(1)->mutable_tensor()->clear_blob();
  ExpectSum(out);
}

TEST_F(ExecutionTest, AMainResultOfAnotherShapeDoesNotReproduce) {
  RecordOverflow(*this);
  op(0).mutable_outputs(0)->mutable_tensor()->set_sizes(0, 2);
  op(0).mutable_outputs(0)->mutable_tensor()->clear_blob();
  EXPECT_THAT(Diagnose().mismatch, HasSubstr("shape"));
}

TEST_F(ExecutionTest, OpsThatTheRecordingPromotedStayPromoted) {
  RecordOverflow(*this);
  op(1).set_promoted(true);
  EXPECT_TRUE(Cures({3}));
}

TEST_F(ExecutionTest, ACudaOpWithNoStandInIsRefused) {
  RecordOverflow(*this);
  AsCudaOp("aten::_thnn_fused_gru_cell");
  EXPECT_THAT(Refusal(), HasSubstr("no CPU kernel"));
}

TEST_F(ExecutionTest, OpsThatComputeNothingAreRefused) {
  RecordOverflow(*this);
  op(3).mutable_site()->set_op("aten::as_strided_");
  EXPECT_THAT(Refusal(), HasSubstr("refused"));
}

TEST_F(ExecutionTest, AnUnknownOpPointsToTheLoadFlag) {
  RecordOverflow(*this);
  op(3).mutable_site()->set_op("mmcv::carafe");
  EXPECT_THAT(Refusal(), HasSubstr("--load"));
}

TEST_F(ExecutionTest, AnArgumentOfTheWrongTypeIsRefused) {
  RecordOverflow(*this);
  op(3).mutable_arguments(0)->set_text("x");
  EXPECT_THAT(Refusal(), HasSubstr("argument 'self' of aten::sum"));
}

TEST_F(ExecutionTest, ASliceLargerThanMemoryIsRefusedBeforeItAllocates) {
  RecordOverflow(*this);
  op(0).mutable_loads(0)->set_strides(0, int64_t{1} << 37);
  slice().mutable_storages(0)->set_bytes(kMaxStorageBytes);
  EXPECT_EQ(TryDiagnose().status().code(),
            absl::StatusCode::kResourceExhausted);
}

}  // namespace
}  // namespace nanhound::replay
