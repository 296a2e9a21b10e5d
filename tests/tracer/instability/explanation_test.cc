#include "tracer/instability/explanation.h"

#include <cstdint>
#include <optional>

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

}  // namespace
}  // namespace nanhound
