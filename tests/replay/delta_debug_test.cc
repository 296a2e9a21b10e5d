#include "replay/delta_debug.h"

#include <numeric>
#include <random>
#include <vector>

#include "absl/algorithm/container.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace nanhound::replay {
namespace {

using ::testing::ElementsAre;

std::vector<int> UpTo(int count) {
  std::vector<int> items(count);
  std::iota(items.begin(), items.end(), 0);
  return items;
}

TEST(LatestPassingTest, FindsEveryThreshold) {
  for (int last = 0; last < 40; ++last) {
    for (int threshold = 0; threshold <= last; ++threshold) {
      EXPECT_EQ(
          LatestPassing(last, [&](int k) { return k <= threshold; }).value(),
          threshold);
    }
  }
}

TEST(MinimizeTest, FindsAFewItemsAmongThousandsInFewTests) {
  int tests = 0;
  const auto passes = [&](const std::vector<int>& items) {
    ++tests;
    return absl::c_includes(items, std::vector<int>{3, 1500, 3998});
  };
  EXPECT_THAT(Minimize(UpTo(4000), passes).value(), ElementsAre(3, 1500, 3998));
  EXPECT_LT(tests, 100);
}

TEST(MinimizeTest, PrefersLateItems) {
  const auto passes = [](const std::vector<int>& items) {
    return !items.empty();
  };
  EXPECT_THAT(Minimize(UpTo(9), passes).value(), ElementsAre(8));
}

TEST(MinimizeTest, NoSingleItemCanGoEvenIfPassingIsNotMonotonic) {
  constexpr int kItems = 10;
  for (int seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    std::vector<bool> table(1 << kItems);
    for (auto&& entry : table) entry = random() % 3 == 0;
    table.back() = true;
    const auto passes = [&](const std::vector<int>& items) -> bool {
      int subset = 0;
      for (const int item : items) subset |= 1 << item;
      return table[subset];
    };
    const std::vector<int> minimal = Minimize(UpTo(kItems), passes).value();
    EXPECT_TRUE(passes(minimal)) << seed;
    for (const int item : minimal) {
      std::vector<int> rest = minimal;
      std::erase(rest, item);
      EXPECT_FALSE(passes(rest)) << seed;
    }
  }
}

TEST(SearchTest, AnErrorEndsTheSearch) {
  const auto fails = [](const auto&) -> absl::StatusOr<bool> {
    return absl::AbortedError("");
  };
  EXPECT_TRUE(absl::IsAborted(LatestPassing(5, fails).status()));
  EXPECT_TRUE(absl::IsAborted(Minimize(UpTo(5), fails).status()));
}

}  // namespace
}  // namespace nanhound::replay
