#include "tools/cli/report/tensor_part.h"

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace nanhound {
namespace {

pb::Tensor TwoRowsFrom(int64_t row) {
  pb::Tensor tensor;
  for (const int64_t size : {2, 3}) tensor.add_sizes(size);
  for (const int64_t size : {8, 3}) tensor.add_whole_sizes(size);
  for (const int64_t start : {row, int64_t{0}}) tensor.add_start(start);
  return tensor;
}

TEST(TensorPartTest, GivesTheProgramsShapeAndIndices) {
  const TensorPart part(TwoRowsFrom(4));
  EXPECT_EQ(part.Ranges(), "[4:6, :]");
  EXPECT_THAT(part.whole_sizes(), testing::ElementsAre(8, 3));
  EXPECT_THAT(part.WholeIndex({1, 2}), testing::ElementsAre(5, 2));
}

TEST(TensorPartTest, IgnoresAPartThatDoesNotFitItsWhole) {
  EXPECT_FALSE(TensorPart(TwoRowsFrom(7)).is_partial());
  EXPECT_FALSE(TensorPart(TwoRowsFrom(-1)).is_partial());
}

}  // namespace
}  // namespace nanhound
