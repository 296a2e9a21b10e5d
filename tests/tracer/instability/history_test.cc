#include "tracer/instability/history.h"

#include <cmath>
#include <string>

#include "gtest/gtest.h"
#include "tracer/instability/sample_schedule.h"

namespace nanhound {
namespace {

TEST(HistoryTest, ALongRunKeepsItsSpikeItsLatestStepsAndAnEvenPast) {
  History history;
  constexpr int64_t kSteps = 1'000'000;
  for (int64_t step = 0; step < kSteps; ++step)
    history.Add({pb::Series::LOSS}, {step, step == 12'345 ? 99.0 : 1.0});
  const Series& losses = *history.Find({pb::Series::LOSS});
  EXPECT_LE(losses.points.size(), 768);
  EXPECT_EQ(Highest(losses.points).step, 12'345);
  EXPECT_EQ(losses.Between(kSteps - 190, kSteps).size(), 190);
  for (int64_t step = 0; step < kSteps; step += kSteps / 100)
    EXPECT_FALSE(losses.Between(step, step + kSteps / 100).empty()) << step;
}

TEST(HistoryTest, ValuesOfOneStepBecomeOne) {
  History history;
  for (const Measure measure :
       {pb::Series::GRADIENT_NORM, pb::Series::ACTIVATION,
        pb::Series::DENOMINATOR}) {
    for (const double value : {3.0, std::nan(""), 4.0})
      history.Add({measure}, {7, value});
  }
  const auto only = [&](Measure measure) {
    EXPECT_EQ(history.Find({measure})->points.size(), 1);
    return history.Find({measure})->points[0].value;
  };
  EXPECT_EQ(only(pb::Series::GRADIENT_NORM), 5);
  EXPECT_EQ(only(pb::Series::ACTIVATION), 4);
  EXPECT_EQ(only(pb::Series::DENOMINATOR), 3);
}

TEST(HistoryTest, ManyModulesLeaveRoomForTheLoss) {
  History history;
  for (int i = 0; i < 10'000; ++i)
    history.Add({pb::Series::ACTIVATION, 0, std::to_string(i)}, {0, 1});
  history.Add({pb::Series::LOSS}, {0, 1});
  EXPECT_LT(history.all().size(), 5000);
  EXPECT_NE(history.Find({pb::Series::LOSS}), nullptr);
}

int SamplesOf(SampleSchedule& schedule, int64_t first, int64_t end,
              bool moves) {
  int samples = 0;
  for (int64_t step = first; step < end; ++step)
    samples += schedule.Samples(step, moves) ? 1 : 0;
  return samples;
}

TEST(SampleScheduleTest, ItIsDenseOnlyForAWhile) {
  SampleSchedule schedule(100);
  EXPECT_EQ(SamplesOf(schedule, 1, 100, false), 6);
  EXPECT_EQ(SamplesOf(schedule, 100, 10'000, false), 99);
  EXPECT_EQ(SamplesOf(schedule, 10'000, 10'040, true), 10);
  EXPECT_LE(SamplesOf(schedule, 10'040, 110'040, true), 5050);
}

}  // namespace
}  // namespace nanhound
