#include <gtest/gtest.h>

#include <cstdint>
#include <random>
#include <set>
#include <vector>

#include "tracer/base/region.h"

namespace nanhound {
namespace {

struct Slice {
  Region region;
  std::set<int64_t> elements;
};

// A box of a contiguous [4, 5, 6] tensor, with steps of 1 or 2.
Slice RandomSlice(std::mt19937& random) {
  const std::vector<int64_t> whole = {4, 5, 6};
  std::vector<int64_t> strides = {30, 6, 1};
  std::vector<int64_t> sizes;
  int64_t offset = 0;
  for (size_t dim = 0; dim < whole.size(); ++dim) {
    const int64_t first = random() % whole[dim];
    const int64_t step = random() % 4 == 0 ? 2 : 1;
    offset += first * strides[dim];
    strides[dim] *= step;
    sizes.push_back(1 + random() % ((whole[dim] - first + step - 1) / step));
  }
  Slice slice{Region::Of(sizes, strides, offset, 4, 0)};
  for (int64_t i = 0; i < sizes[0] * sizes[1] * sizes[2]; ++i) {
    slice.elements.insert(offset + i / (sizes[1] * sizes[2]) * strides[0] +
                          i / sizes[2] % sizes[1] * strides[1] +
                          i % sizes[2] * strides[2]);
  }
  return slice;
}

TEST(OverlapTest, NeverMissesASharedElement) {
  std::mt19937 random(0);
  int interleaved = 0;
  for (int round = 0; round < 20'000; ++round) {
    const Slice a = RandomSlice(random);
    const Slice b = RandomSlice(random);
    std::set<int64_t> both = a.elements;
    both.insert(b.elements.begin(), b.elements.end());
    const bool share = both.size() < a.elements.size() + b.elements.size();
    ASSERT_TRUE(a.region.Overlaps(b.region) || !share) << round;
    interleaved += a.region.extent.Overlaps(b.region.extent) &&
                   !a.region.Overlaps(b.region);
  }
  EXPECT_GT(interleaved, 1000);
}

TEST(OverlapTest, TellsTheNewestPositionOfACacheFromTheOthers) {
  const auto positions = [](int64_t first, int64_t count) {
    return Region::Of({8, count, 64}, {400 * 64, 64, 1}, first * 64, 2, 0);
  };
  EXPECT_FALSE(positions(0, 10).Overlaps(positions(10, 1)));
  EXPECT_TRUE(positions(0, 11).Overlaps(positions(10, 1)));
}

}  // namespace
}  // namespace nanhound
