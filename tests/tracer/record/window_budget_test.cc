#include "tracer/record/window_budget.h"

#include "gtest/gtest.h"

namespace nanhound {
namespace {

constexpr int64_t kGiB = int64_t{1} << 30;

class BudgetTest : public testing::Test {
 protected:
  // On a device of 80 GiB, with 5 in the window. All in GiB.
  int64_t At(int64_t own, bool in_optimizer = false,
             std::optional<int64_t> wanted = std::nullopt) {
    const int64_t used = (own + 5) * kGiB;
    budget_.Update({80 * kGiB, used, 80 * kGiB - used}, 5 * kGiB, wanted,
                   in_optimizer);
    return budget_.bytes() / kGiB;
  }

  WindowBudget budget_;
};

TEST_F(BudgetTest, IsATenthOfTheDevice) {
  EXPECT_EQ(At(40), 8);
  EXPECT_FALSE(budget_.squeezed());
}

TEST_F(BudgetTest, LeavesRoomForThePeakToComeAgain) {
  // Of 17 GiB, 5 cannot be used, and the window takes a quarter of the rest.
  EXPECT_EQ(At(63), 3);
  EXPECT_TRUE(budget_.squeezed());
  budget_.EndStep();
  EXPECT_EQ(At(20), 3);
  budget_.EndStep();
  EXPECT_EQ(At(20), 8);
}

TEST_F(BudgetTest, ExpectsTheOptimizersNewStateUnderTheNextPeak) {
  EXPECT_EQ(At(63), 3);
  At(10, /*in_optimizer=*/true);
  At(18, /*in_optimizer=*/true);
  budget_.EndStep();
  EXPECT_EQ(At(18), 1);
}

TEST_F(BudgetTest, OnlyTheOptimizerBorrowsWhatTheActivationsTook) {
  EXPECT_EQ(At(30), 8);
  EXPECT_EQ(At(20), 8);
  EXPECT_EQ(At(20, /*in_optimizer=*/true), 18);
  EXPECT_EQ(At(1, /*in_optimizer=*/true), 24);
  EXPECT_EQ(At(31, /*in_optimizer=*/true), 8);
  EXPECT_EQ(At(20, /*in_optimizer=*/true, /*wanted=*/2 * kGiB), 2);
}

TEST_F(BudgetTest, ThePeakOfAnEarlierStepIsNotBorrowed) {
  At(40);
  budget_.EndStep();
  EXPECT_EQ(At(20, /*in_optimizer=*/true), 8);
}

}  // namespace
}  // namespace nanhound
