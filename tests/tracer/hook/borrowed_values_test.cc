#include "tracer/hook/borrowed_values.h"

#include <cstdint>
#include <vector>

#include "gtest/gtest.h"

namespace nanhound {
namespace {

TEST(BorrowedValuesTest, EachListOfNumbersKeepsItsOwnValues) {
  std::vector<std::vector<int64_t>> lists = {{}, {INT32_MIN}, {INT32_MAX}};
  for (int64_t a = -20; a <= 20; ++a) {
    lists.push_back({a});
    for (int64_t b = -20; b <= 20; ++b)
      lists.insert(lists.end(), {{a, b}, {a, b, a}, {0, a, b}, {0, 0, a, b}});
  }
  for (const std::vector<int64_t>& list : lists) {
    BorrowedValues values;
    values.Add(c10::IntArrayRef(list));
    values.Add(c10::fromIntArrayRefSlow(list));
    EXPECT_EQ(values.all()[0].toIntVector(), list);
    EXPECT_EQ(values.all()[1].toIntVector(), list);
  }
}

}  // namespace
}  // namespace nanhound
