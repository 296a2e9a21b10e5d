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

TEST(LossCourseTest, ASpikeNeedNotTopTheLossesOnTheWayDown) {
  const std::vector<Departure> departures =
      DeparturesOf({{10, 9}, {10, 4}, {10, 2}, {40, 1}, {1, 5}, {50, 1}});
  ASSERT_EQ(departures.size(), 1);
  EXPECT_EQ(departures[0].shape, Departure::Shape::kSpike);
  EXPECT_EQ(departures[0].step, 70);
  EXPECT_GE(departures[0].steady_from, 25);
}

TEST(LossCourseTest, AShiftIsNoSpikeForOneStepThatIsHighOrLow) {
  for (const double chance : {1.5, 7.7}) {
    const std::vector<Departure> departures =
        DeparturesOf({{50, 1}, {2, 4}, {1, chance}, {50, 3.8}});
    ASSERT_EQ(departures.size(), 1);
    EXPECT_EQ(departures[0].shape, Departure::Shape::kShift) << chance;
  }
}

TEST(LossCourseTest, ASpikeMustTopAnEarlierOne) {
  EXPECT_EQ(DeparturesOf({{50, 1}, {1, 9}, {70, 1}, {1, 9}, {50, 1}}).size(),
            1);
}

TEST(LossCourseTest, AJumpThatShowsOnlyByStayingIsAShift) {
  // The spike keeps its first step from standing out.
  const Departure shift =
      DeparturesOf({{50, 1}, {1, 9}, {30, 1}, {60, 5}}).back();
  EXPECT_FALSE(shift.sudden);
  EXPECT_EQ(shift.shape, Departure::Shape::kShift);
  EXPECT_EQ(shift.step, 81);
  const Departure rise =
      DeparturesOf({{50, 1}, {1, 9}, {30, 1}, {1, 3}, {1, 5}, {60, 8}}).back();
  EXPECT_EQ(rise.shape, Departure::Shape::kRise);
}

TEST(LossCourseTest, FirstStepsThatAreLowByChanceAreNotItsCourseForGood) {
  const std::vector<Departure> departures =
      DeparturesOf({{1, 9}, {3, 0.8}, {100, 1}, {60, 1.9}});
  ASSERT_FALSE(departures.empty());
  EXPECT_EQ(departures[0].step, 104);
  EXPECT_NEAR(departures[0].usual, 1, 0.05);
}

TEST(LossCourseTest, SaysWhetherTheLossWasNoisy) {
  std::vector<std::pair<int, double>> levels;
  for (int i = 0; i < 20; ++i) levels.insert(levels.end(), {{3, 1}, {1, 2}});
  levels.insert(levels.end(), {{1, 100}, {20, 1}});
  EXPECT_TRUE(DeparturesOf(levels).at(0).noisy);
  EXPECT_FALSE(DeparturesOf({{80, 1}, {1, 100}, {20, 1}}).at(0).noisy);
}

}  // namespace
}  // namespace nanhound
