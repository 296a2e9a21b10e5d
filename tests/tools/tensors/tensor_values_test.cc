#include "tools/cli/tensors/tensor_values.h"

#include <cstdint>
#include <string>
#include <tuple>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/tools/sample_run.h"
#include "tools/cli/tensors/saved_tensors.h"

namespace nanhound {
namespace {

using ::testing::HasSubstr;

TEST(TensorValuesTest, DecodesEachDtype) {
  using Case = std::tuple<const char*, uint64_t, const char*>;
  for (const auto& [name, bits, text] : {
           Case{"bool", 1, "true"},
           Case{"int8", 0x80, "-128"},
           Case{"uint16", 0xFFFF, "65535"},
           Case{"int64", 0x8000000000000001, "-9223372036854775807"},
           Case{"float16", 0x7BFF, "65504"},
           Case{"float16", 0x8001, "-5.9605e-08"},
           Case{"float16", 0xFC00, "-inf"},
           Case{"float16", 0x7C01, "NaN"},
           Case{"bfloat16", 0x3FC0, "1.5"},
           Case{"float32", 0x3DCCCCCD, "0.100000001"},
           Case{"float64", 0x4000000000000000, "2"},
           Case{"float8_e4m3fn", 0x7E, "448"},
           Case{"float8_e4m3fn", 0xFF, "NaN"},
           Case{"float8_e4m3fnuz", 0x7F, "240"},
           Case{"float8_e5m2", 0x7B, "57344"},
           Case{"float8_e5m2fnuz", 0x7F, "57344"},
           Case{"float8_e5m2fnuz", 0x80, "NaN"},
           Case{"float8_e8m0fnu", 0x80, "2"},
           Case{"complex32", 0xC0003C00, "1-2j"},
           Case{"complex64", 0x400000003F800000, "1+2j"},
       }) {
    const Dtype& dtype = *FindDtype(name);
    const Value value =
        DecodeValue(dtype, reinterpret_cast<const char*>(&bits));
    EXPECT_EQ(ValueText(dtype, value), text) << name;
  }
}

class SavedTensorTest : public ::testing::Test {
 protected:
  absl::StatusOr<TensorValues> Read() {
    return TensorValues::Read(*run_.Open().traces[0], self_);
  }

  SampleRun run_;
  pb::Finding finding_ = run_.WithSavedMul(LlamaOverflow());
  pb::Tensor self_ = FindSavedTensor(finding_, "self").value().tensor;
};

TEST_F(SavedTensorTest, AppliesTheNegativeBit) {
  self_.set_negative(true);
  EXPECT_EQ(Read().value()[0], Value(-300.0));
}

TEST_F(SavedTensorTest, StoresAnExpandedDimensionOnce) {
  self_.add_sizes(1000);
  self_.add_strides(0);
  EXPECT_EQ(Read().value().size(), 4);
}

TEST_F(SavedTensorTest, RefusesSizesThatDisagreeWithTheBlob) {
  self_.set_sizes(0, 3);
  EXPECT_THAT(Read().status().ToString(), HasSubstr("12 bytes, but 8"));
  self_.set_sizes(0, (int64_t{1} << 62) + 2);
  EXPECT_THAT(Read().status().ToString(), HasSubstr("impossible"));
}

TEST_F(SavedTensorTest, TakesAnArgumentsValuesFromItsLoad) {
  pb::Op& op = *finding_.mutable_slice()->mutable_ops(0);
  *op.add_loads() = self_;
  op.mutable_arguments(0)->mutable_tensor()->clear_blob();
  EXPECT_EQ(InputTensors(op)[0].tensor.blob(), self_.blob());
}

}  // namespace
}  // namespace nanhound
