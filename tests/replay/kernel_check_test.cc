// Wrong kernels are planted as custom ops, which are exact only in fp64.
#include <ATen/ops/mm.h>
#include <ATen/ops/randn.h>
#include <torch/library.h>

#include <string>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "nlohmann/json.hpp"
#include "replay/commands.h"
#include "tests/replay/recorder.h"

namespace nanhound::replay {
namespace {

// TF32 keeps as many bits of each factor as fp16 does.
at::Tensor ProductInTenBits(const at::Tensor& a, const at::Tensor& b) {
  if (a.scalar_type() != at::kFloat) return at::mm(a, b);
  return at::mm(a.to(at::kHalf).to(at::kFloat), b.to(at::kHalf).to(at::kFloat));
}

at::Tensor ProductWithoutLastTile(const at::Tensor& a, const at::Tensor& b) {
  if (a.scalar_type() != at::kFloat) return at::mm(a, b);
  const int64_t kept = a.size(1) - 32;
  return at::mm(a.narrow(1, 0, kept), b.narrow(0, 0, kept));
}

at::Tensor ProductOnlyInFloat(const at::Tensor& a, const at::Tensor& b) {
  TORCH_CHECK(a.scalar_type() == at::kFloat, "it takes only float32");
  return at::mm(a, b);
}

TORCH_LIBRARY(planted, library) {
  library.def("ten_bits(Tensor a, Tensor b) -> Tensor");
  library.def("short_sum(Tensor a, Tensor b) -> Tensor");
  library.def("only_float(Tensor a, Tensor b) -> Tensor");
  library.impl("ten_bits", c10::kCPU, ProductInTenBits);
  library.impl("short_sum", c10::kCPU, ProductWithoutLastTile);
  library.impl("only_float", c10::kCPU, ProductOnlyInFloat);
}

// Of a step that is `op` on a long product, and then torch's own ops.
nlohmann::json CompareProduct(const std::string& op) {
  Recorder recorder;
  const at::Tensor product =
      recorder.Op(op, {at::randn({16, 512}), at::randn({512, 16})});
  const at::Tensor centred =
      recorder.Op("aten::sub.Tensor", {product, product.mean()});
  recorder.Op("aten::sum", {centred});  // It cancels, but is no wrong kernel.
  recorder.finding().set_kind(pb::KIND_SAVED_STEP);
  pb::Slice::Subject& subject = *recorder.slice().add_subjects();
  subject.set_type(pb::Slice::Subject::OUTPUT);
  *subject.mutable_tensor() = recorder.op(1).outputs(0).tensor();
  subject.set_op(1);
  return nlohmann::json::parse(
      CompareCommand({.paths = {recorder.Save()}, .format = Format::kJson})
          .out);
}

TEST(KernelCheckTest, TorchsOwnKernelsPass) {
  const nlohmann::json result = CompareProduct("aten::mm");
  EXPECT_EQ(result.at("agrees"), true);
  EXPECT_TRUE(result.at("kernels").empty()) << result;
}

TEST(KernelCheckTest, FewerBitsAreListedThoughTheStepAgrees) {
  const nlohmann::json result = CompareProduct("planted::ten_bits");
  EXPECT_EQ(result.at("agrees"), true);
  ASSERT_EQ(result.at("kernels").size(), 1) << result;
  EXPECT_EQ(result["kernels"][0]["site"]["op"], "planted::ten_bits");
  EXPECT_NEAR(result["kernels"][0]["error"].get<double>(), 3e-4, 1e-4);
}

TEST(KernelCheckTest, AKernelThatIsWrongInFp32DecidesTheVerdict) {
  const nlohmann::json result = CompareProduct("planted::short_sum");
  EXPECT_EQ(result.at("agrees"), false);
  ASSERT_EQ(result.at("sites").size(), 1) << result;
  EXPECT_EQ(result["sites"][0]["op"], "planted::short_sum");
  EXPECT_EQ(result["sites"][0]["cause"], "kernel");
}

TEST(KernelCheckTest, AnOpWithNoWiderKernelIsNamedAsUnchecked) {
  EXPECT_THAT(CompareProduct("planted::only_float").at("notes").dump(),
              testing::HasSubstr("wider dtype: planted::only_float"));
}

}  // namespace
}  // namespace nanhound::replay
