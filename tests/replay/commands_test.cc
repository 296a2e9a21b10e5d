#include "replay/commands.h"

#include <ATen/Context.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "proto/io/fix.h"
#include "proto/io/saved_replay.h"
#include "replay/libraries.h"
#include "tests/replay/recorder.h"

namespace nanhound::replay {
namespace {

namespace fs = std::filesystem;

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::StartsWith;

class CommandsTest : public testing::Test, public Recorder {
 protected:
  Flags Text() { return {.paths = {Save()}}; }
  Flags Json() { return {.paths = {Save()}, .format = Format::kJson}; }
};

TEST_F(CommandsTest, ReplayJsonHasTheVerdictAndSpellsOutInfinity) {
  RecordOverflow(*this);
  const Outcome outcome = ReplayCommand(Json());
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(
      outcome.out,
      AllOf(StartsWith(R"({"schema":1,"reproduced":true,"fp32_cures":true,)"),
            HasSubstr(R"("verdict":"overflow")"),
            HasSubstr(R"("divergence":{"index":1,"op":"aten::mul")"),
            HasSubstr(R"("results":{"recorded":"inf","fp32":90000.0})")));
}

TEST_F(CommandsTest, ReplayLeavesItsResultForItsOwnerOnly) {
  RecordOverflow(*this);
  const Outcome outcome = ReplayCommand(Json());
  const fs::path path = folder() / "test.replay-0.json";
  EXPECT_EQ(fs::status(path).permissions(),
            fs::perms::owner_read | fs::perms::owner_write);
  std::stringstream saved;
  saved << std::ifstream(path).rdbuf();
  EXPECT_EQ(saved.str(), outcome.out);
  EXPECT_EQ(fs::status(SavedReplayPath(path)).permissions(),
            fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_EQ(ReadSavedReplay(path).value().verdict(), "overflow");
}

TEST_F(CommandsTest, TheCommandGetsAMessage) {
  RecordOverflow(*this);
  Flags flags = {.paths = {Save()}, .format = Format::kMessage};
  pb::ReplayAnswer answer;
  ASSERT_TRUE(answer.ParseFromString(BisectCommand(flags).out));
  EXPECT_EQ(answer.bisection().fix().fp32_sites_size(), 2);
  ASSERT_TRUE(answer.ParseFromString(ReplayCommand(flags).out));
  EXPECT_EQ(answer.replay().rows_size(), 4);
  flags.device = "\xff";
  ASSERT_TRUE(answer.ParseFromString(BisectCommand(flags).out));
  EXPECT_THAT(answer.error(), HasSubstr("the device must be"));
}

TEST_F(CommandsTest, ALongTableIsAbridgedAroundTheOrigin) {
  at::Tensor x = Half({300});
  for (int i = 0; i < 50; ++i) x = Op("aten::neg", {x});
  Op("aten::sqrt", {Origin(pb::KIND_OVERFLOW, "aten::mul.Tensor", {x, x})});
  EXPECT_THAT(
      ReplayCommand(Text()).out,
      AllOf(HasSubstr("... 45 more"), HasSubstr("model.py:46"),
            Not(HasSubstr("model.py:45")), HasSubstr("origin, divergence")));
}

TEST_F(CommandsTest, ControlCharactersDoNotReachTheTerminal) {
  RecordOverflow(*this);
  op(1).mutable_site()->set_module("a\x1b[2J");
  op(1).mutable_site()->mutable_frame()->set_file("b\x1b[2J.py");
  slice().add_cuts("c\x1b[2J");
  for (const Outcome& outcome :
       {ReplayCommand(Text()), BisectCommand(Text()), ReplayCommand(Json()),
        BisectCommand(Json())}) {
    EXPECT_THAT(outcome.out, AllOf(HasSubstr("[2J"), Not(HasSubstr("\x1b"))));
  }
}

TEST_F(CommandsTest, AVerifiedFixIsWritten) {
  RecordOverflow(*this);
  Flags flags = Json();
  flags.output = folder() / "fix.json";
  const Outcome outcome = BisectCommand(flags);
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.out,
              StartsWith(R"({"schema":1,"verified":true,"scope":"slice")"));
  EXPECT_EQ(ReadFix(flags.output).value().fp32_sites_size(), 2);
}

TEST_F(CommandsTest, AnUnverifiedFixIsNotWritten) {
  Origin(pb::KIND_INF, "aten::log", {Half({0})});
  Flags flags = Text();
  flags.output = folder() / "fix.json";
  EXPECT_EQ(BisectCommand(flags).status, kExitUnverified);
  EXPECT_FALSE(fs::exists(flags.output));
}

TEST_F(CommandsTest, AnErrorIsOneJsonObject) {
  const Outcome outcome =
      ReplayCommand({.paths = {folder() / "absent"}, .format = Format::kJson});
  EXPECT_EQ(outcome.status, kExitError);
  EXPECT_THAT(outcome.out, StartsWith(R"({"schema":1,"error":)"));
}

TEST_F(CommandsTest, AProgramErrorHasNothingToReplay) {
  finding().set_kind(pb::KIND_PROGRAM_ERROR);
  EXPECT_THAT(ReplayCommand(Text()).err, HasSubstr("raised outside any op"));
}

TEST_F(CommandsTest, AKernelOutsideTheDispatcherHasNothingToReplay) {
  finding().set_outside_dispatcher(true);
  EXPECT_THAT(BisectCommand(Text()).err, HasSubstr("--eager"));
}

TEST_F(CommandsTest, ATraceWithNoTensorsHasNothingToReplay) {
  Origin(pb::KIND_INF, "aten::log", {Half({0})});
  op(0).mutable_loads(0)->clear_blob();
  op(0).mutable_arguments(0)->mutable_tensor()->clear_blob();
  op(0).mutable_outputs(0)->mutable_tensor()->clear_blob();
  EXPECT_THAT(ReplayCommand(Text()).err, HasSubstr("--no-tensors"));
}

TEST_F(CommandsTest, AnUnknownDeviceOrLibraryIsAnError) {
  RecordOverflow(*this);
  Flags flags = Text();
  flags.device = "tpu";
  EXPECT_THAT(ReplayCommand(flags).err, HasSubstr("not 'tpu'"));
  flags.device = "cuda:999";
  EXPECT_THAT(ReplayCommand(flags).err, HasSubstr("no device cuda:999"));
  flags.libraries = {folder() / "absent.so"};
  EXPECT_THAT(ReplayCommand(flags).err, HasSubstr("cannot load"));
}

TEST_F(CommandsTest, TorchvisionsOpsLoadWithoutPython) {
  const absl::Status loaded = LoadTorchvision();
  if (absl::IsNotFound(loaded)) GTEST_SKIP() << loaded;
  ASSERT_EQ(loaded, absl::OkStatus());
  Origin(
      pb::KIND_OP_ERROR, "torchvision::roi_align",
      {Half({1, 2, 3, 4}).view({1, 1, 2, 2}),
       Values({0, 0, 0, 1, 1}, at::kFloat).view({1, 5}), 1.0, 1, 1, 2, false});
  EXPECT_THAT(ReplayCommand(Json()).out,
              HasSubstr(R"("verdict":"mixed dtypes")"));
}

TEST_F(CommandsTest, AGpuTraceRunsOnWhateverThisMachineHas) {
  RecordLostEpsilon(*this);
  PretendGpu();
  EXPECT_THAT(ReplayCommand(Json()).out,
              AllOf(HasSubstr(R"("reproduced":true,"fp32_cures":true)"),
                    HasSubstr(at::hasCUDA() ? R"("device_differs":false)"
                                            : R"("device_differs":true)")));
}

class GpuCommandsTest : public CommandsTest {
 protected:
  void SetUp() override {
    if (!at::hasCUDA()) GTEST_SKIP() << "there is no GPU";
  }
};

TEST_F(GpuCommandsTest, AnOverflowIsBisected) {
  RecordOverflow(*this);
  PretendGpu();
  EXPECT_THAT(BisectCommand(Text()).out, HasSubstr("running 2 sites"));
}

TEST_F(GpuCommandsTest, ABadIndexLeavesTheDeviceAlive) {
  Origin(pb::KIND_OP_ERROR, "aten::embedding",
         {Half({1, 2}).view({2, 1}), Values({5}, at::kLong)});
  PretendGpu();
  EXPECT_THAT(ReplayCommand(Text()).out, HasSubstr("came in with the data"));
  EXPECT_EQ(Half({1, 2}).cuda().sum().item().toDouble(), 3);
}

}  // namespace
}  // namespace nanhound::replay
