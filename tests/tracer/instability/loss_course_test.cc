#include "tracer/instability/loss_course.h"

#include <utility>
#include <vector>

#include "gtest/gtest.h"

namespace nanhound {
namespace {

// Each level lasts for its number of steps, with a little noise.
std::vector<Departure> DeparturesOf(
    const std::vector<std::pair<int, double>>& levels) {
  LossCourse course;
  std::vector<Departure> departures;
  int64_t step = 0;
  for (const auto& [steps, level] : levels) {
    for (int i = 0; i < steps; ++i, ++step) {
      if (const auto departure =
              course.Add({step, level * (1 + 0.02 * (step % 3))}))
        departures.push_back(*departure);
    }
  }
  return departures;
}

TEST(LossCourseTest, ALossThatHoversIsOneDepartureFromItsFirstStep) {
  const std::vector<Departure> departures = DeparturesOf(
      {{30, 4}, {10, 5.5}, {10, 7}, {30, 5.5}, {20, 7}, {20, 5.5}});
  ASSERT_FALSE(departures.empty());
  for (const Departure& departure : departures) {
    EXPECT_EQ(departure.step, 30);
    EXPECT_FALSE(departure.recovered);
  }
}

TEST(LossCourseTest, AJumpIsASpikeIfItDropsAndAShiftIfItStays) {
  const std::vector<Departure> spike = DeparturesOf({{50, 1}, {1, 9}, {50, 1}});
  ASSERT_EQ(spike.size(), 1);
  EXPECT_EQ(spike[0].shape, Departure::Shape::kSpike);
  EXPECT_TRUE(spike[0].recovered);
  const std::vector<Departure> shift = DeparturesOf({{50, 1}, {50, 9}});
  ASSERT_EQ(shift.size(), 1);
  EXPECT_EQ(shift[0].shape, Departure::Shape::kShift);
  EXPECT_EQ(shift[0].step, 50);
}

}  // namespace
}  // namespace nanhound
