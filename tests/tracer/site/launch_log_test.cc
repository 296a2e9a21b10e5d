#include "tracer/site/launch_log.h"

#include <string>
#include <utility>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace nanhound {
namespace {

using ::testing::ElementsAre;

constexpr int64_t kTensor = 0x7f0000001000;
constexpr int64_t kOtherTensor = 0x7f0000002000;

ForeignLaunch Given(uint64_t sequence, const std::vector<int64_t>& words) {
  ForeignLaunch launch{.sequence = sequence};
  launch.AddParameter(words.data(), words.size() * sizeof(int64_t));
  return launch;
}

std::string WriterIn(LaunchLog& log, uint64_t after = 0, uint64_t before = 99) {
  const auto launch = log.LastToTouch({kTensor, kTensor + 256}, after, before);
  return launch ? *launch->kernel : "(no launch)";
}

TEST(LaunchLogTest, NamesTheLastLaunchInRangeThatWasGivenTheTensor) {
  LaunchLog log;
  log.AddForeign(Given(1, {kTensor}), "first");
  log.AddForeign(Given(2, {64, kTensor + 255}), "_Z6secondPf");
  log.AddForeign(Given(3, {kOtherTensor, kTensor + 256}), "third");
  EXPECT_EQ(WriterIn(log), "second(float*)");
  EXPECT_EQ(WriterIn(log, 0, 2), "first");
  EXPECT_EQ(WriterIn(log, 2), "(no launch)");
}

TEST(LaunchLogTest, ANameDoesNotGoByTheAddressOfItsSymbol) {
  LaunchLog log;
  char symbol[] = "kernel_a";
  log.AddForeign(Given(1, {kOtherTensor}), symbol);
  log.AddForOp(2, symbol);
  symbol[7] = 'b';
  log.AddForeign(Given(3, {kTensor}), symbol);
  log.AddForOp(2, symbol);
  EXPECT_EQ(WriterIn(log), "kernel_b");
  EXPECT_THAT(log.KernelsOf(2), ElementsAre("kernel_a", "kernel_b"));
}

TEST(LaunchLogTest, ALaterLaunchWithUnreadParametersLeavesNoName) {
  LaunchLog log;
  log.AddForeign({.sequence = 1, .has_unread_parameters = true}, "graph");
  EXPECT_EQ(WriterIn(log), "(no launch)");
  log.AddForeign(Given(2, {kTensor}), "kernel");
  EXPECT_EQ(WriterIn(log), "kernel");
  log.AddForeign({.sequence = 3, .has_unread_parameters = true}, "graph");
  EXPECT_EQ(WriterIn(log), "");
  EXPECT_EQ(WriterIn(log, 0, 3), "kernel");
}

TEST(LaunchLogTest, ALaunchWithTooManyPointersToKeepLeavesNoName) {
  LaunchLog log;
  log.AddForeign(Given(1, {kTensor}), "innocent");
  std::vector<int64_t> pointers(1000, kOtherTensor);
  pointers.push_back(kTensor);
  log.AddForeign(Given(2, pointers), "guilty");
  EXPECT_EQ(WriterIn(log), "");
}

TEST(LaunchLogTest, ForgottenLaunchesAreCountedButNotNamed) {
  LaunchLog log;
  log.AddForeign(Given(1, {kTensor}), "kernel");
  log.ForgetForeign();
  EXPECT_EQ(WriterIn(log), "(no launch)");
  EXPECT_FALSE(log.LastForeign());
  EXPECT_EQ(log.foreign_launches(), 1);
}

}  // namespace
}  // namespace nanhound
