#include "tracer/base/region.h"

#include <gtest/gtest.h>

namespace nanhound {
namespace {

Region Floats(absl::Span<const int64_t> sizes,
              absl::Span<const int64_t> strides, int64_t offset = 0) {
  return Region::Of(sizes, strides, offset, 4, 0);
}

TEST(RegionTest, ViewsOfTheSameElementsAreEqual) {
  const Region flat = Floats({24}, {1});
  EXPECT_EQ(Floats({4, 6}, {6, 1}), flat);
  EXPECT_EQ(Floats({6, 4}, {1, 6}), flat);
  EXPECT_EQ(Floats({5, 1, 24}, {0, 7, 1}), flat);
}

TEST(RegionTest, AScalarIsOneDenseElement) {
  const Region scalar = Floats({}, {}, 3);
  EXPECT_TRUE(scalar.dense());
  EXPECT_EQ(scalar.extent, (Extent{12, 16}));
}

TEST(RegionTest, ARegionWithGapsCoversOnlyItself) {
  const Region columns = Floats({4, 2}, {6, 1});
  EXPECT_EQ(columns.bytes(), 32);
  EXPECT_TRUE(columns.Covers(columns));
  EXPECT_FALSE(columns.Covers(Floats({1}, {1}, 3)));
  EXPECT_TRUE(Floats({24}, {1}).Covers(columns));
}

}  // namespace
}  // namespace nanhound
