#include "tracer/instability/explanation.h"

#include <cstdint>
#include <optional>

#include "absl/functional/function_ref.h"
#include "gtest/gtest.h"

namespace nanhound {
namespace {

// The loss rises from step 200 on and peaks at 215. By 216 the attention logits
// have grown. The rate jumps at `step_of_jump`.
Measure FirstMover(int64_t step_of_jump) {
  History history;
  for (int64_t step = 0; step < 220; ++step) {
    history.Add({pb::Series::LOSS}, {step, step < 200 ? 0.3 : 3.0});
    history.Add({pb::Series::LEARNING_RATE},
                {step, step < step_of_jump ? 1e-4 : 1e-2});
  }
  for (const Point point : {Point{63, 7}, {100, 7}, {216, 120}})
    history.Add({pb::Series::ATTENTION_LOGIT, 0, "attention"}, point);
  const Departure rise{.step = 200,
                       .last_step = 219,
                       .usual = 0.3,
                       .peak = {215, 7},
                       .growth = 10,
                       .lasting = true};
  const std::optional<Explanation> explanation = Explain(rise, {}, history);
  return explanation ? explanation->instability.movements(0).measure()
                     : pb::Series::LOSS;
}

TEST(ExplanationTest, ARateThatJumpsAboutWhereARiseBeginsComesFirst) {
  for (const int64_t step : {195, 199, 200, 204})
    EXPECT_EQ(FirstMover(step), pb::Series::LEARNING_RATE) << step;
}

TEST(ExplanationTest, ARateThatJumpsWellIntoARiseDoesNot) {
  EXPECT_EQ(FirstMover(212), pb::Series::ATTENTION_LOGIT);
}

// The loss is five times as high from step 200 on.
std::optional<Explanation> ExplainWith(
    Departure::Shape shape, absl::FunctionRef<double(int64_t)> rate,
    absl::FunctionRef<double(int64_t)> gradient_norm) {
  History history;
  for (int64_t step = 0; step < 220; ++step) {
    history.Add({pb::Series::LOSS}, {step, step < 200 ? 1.0 : 5.0});
    history.Add({pb::Series::LEARNING_RATE}, {step, rate(step)});
    history.Add({pb::Series::GRADIENT_NORM}, {step, gradient_norm(step)});
  }
  return Explain({.shape = shape,
                  .step = 200,
                  .last_step = 219,
                  .usual = 1,
                  .peak = {210, 5},
                  .growth = 5,
                  .undone = 1,
                  .lasting = true},
                 {}, history);
}

double Level(int64_t /*step*/) { return 1; }
double Ramp(int64_t step) { return static_cast<double>(step); }
double StaysUp(int64_t step) { return step < 200 ? 1 : 20; }
double JumpsOnce(int64_t step) { return step == 200 ? 20 : step < 200 ? 1 : 4; }

TEST(ExplanationTest, ALinearWarmUpExplainsARiseButIsNoGroundForAWarning) {
  const auto first_mover = [](const std::optional<Explanation>& explanation) {
    return explanation ? explanation->instability.movements(0).measure()
                       : pb::Series::LOSS;
  };
  const Departure::Shape rise = Departure::Shape::kRise;
  EXPECT_EQ(first_mover(ExplainWith(rise, Ramp, StaysUp)),
            pb::Series::LEARNING_RATE);
  EXPECT_EQ(first_mover(ExplainWith(rise, Level, StaysUp)),
            pb::Series::GRADIENT_NORM);
  EXPECT_FALSE(ExplainWith(rise, Ramp, Level));
}

TEST(ExplanationTest, ALossThatStaysUpAfterOneHugeGradientIsNoNewTask) {
  const Departure::Shape shift = Departure::Shape::kShift;
  EXPECT_FALSE(ExplainWith(shift, Level, StaysUp));
  const std::optional<Explanation> setback =
      ExplainWith(shift, Level, JumpsOnce);
  EXPECT_TRUE(setback && setback->instability.by_batch());
}

bool TellsOfSpike(bool noisy, double gradient_norm) {
  History history;
  for (int64_t step = 0; step < 212; ++step) {
    history.Add({pb::Series::LOSS}, {step, step == 200 ? 40.0 : 1.0});
    history.Add({pb::Series::GRADIENT_NORM},
                {step, step == 200 ? gradient_norm : 1});
  }
  const Departure spike{.shape = Departure::Shape::kSpike,
                        .sudden = true,
                        .step = 200,
                        .last_step = 211,
                        .growth = 40,
                        .over_highest = 3,
                        .noisy = noisy};
  return Explain(spike, {}, history).has_value();
}

TEST(ExplanationTest, ASpikeOfANoisyLossNeedsAHugeGradient) {
  EXPECT_TRUE(TellsOfSpike(/*noisy=*/false, 5));
  EXPECT_FALSE(TellsOfSpike(/*noisy=*/true, 5));
  EXPECT_TRUE(TellsOfSpike(/*noisy=*/true, 20));
}

}  // namespace
}  // namespace nanhound
