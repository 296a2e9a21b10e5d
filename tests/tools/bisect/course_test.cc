#include "tools/cli/bisect/course.h"

#include <cmath>
#include <functional>
#include <random>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace nanhound {
namespace {

using Curve = std::function<double(int)>;

std::optional<std::string> CourseOf(const Curve& curve, double noise) {
  std::mt19937 random(1);  // NOLINT(cert-msc51-cpp)
  std::normal_distribution<double> normal;
  std::vector<double> losses(200);
  for (int step = 0; step < 200; ++step) {
    losses[step] = curve(step) * std::exp(noise * normal(random));
  }
  return LeftCourse(losses, 200);
}

double Descent(int step) { return 0.5 + 2 * std::exp(-step / 15.0); }

TEST(LeftCourseTest, FindsWhereALastingRiseBegan) {
  EXPECT_THAT(
      CourseOf([](int step) { return step < 140 ? Descent(step) : 2.7; }, 0.1),
      testing::Optional(testing::ContainsRegex("about step 1[34][0-9],")));
}

TEST(LeftCourseTest, IgnoresNoiseSpikesAndRisesThatPass) {
  EXPECT_EQ(CourseOf(Descent, 0.6), std::nullopt);
  EXPECT_EQ(CourseOf([](int) { return 1.0; }, 0.6), std::nullopt);
  EXPECT_EQ(CourseOf([](int s) { return s > 197 ? 1e4 : Descent(s); }, 0.1),
            std::nullopt);
  EXPECT_EQ(CourseOf([](int s) { return s / 30 == 3 ? 9 : Descent(s); }, 0.1),
            std::nullopt);
}

std::optional<std::string> GrowthOf(const Curve& curve) {
  pb::History history;
  for (int step = 0; step == 0 || curve(step - 1) < 65504; ++step) {
    history.add_steps(step);
    history.add_max_abs(curve(step));
  }
  return KeepsGrowing(history);
}

TEST(KeepsGrowingTest, SaysWhenFp32WouldOverflow) {
  EXPECT_THAT(GrowthOf([](int step) { return std::pow(1.5, step); }),
              testing::Optional(testing::EndsWith("about step 219")));
}

TEST(KeepsGrowingTest, IgnoresOneLoudBatchAndGrowthThatSlows) {
  EXPECT_EQ(GrowthOf([](int step) { return step == 40 ? 1e5 : 9; }),
            std::nullopt);
  EXPECT_EQ(GrowthOf([](int step) { return 1 + 900.0 * step; }), std::nullopt);
  EXPECT_EQ(GrowthOf([](int step) { return 1 + 9.0 * step * step; }),
            std::nullopt);
}

}  // namespace
}  // namespace nanhound
