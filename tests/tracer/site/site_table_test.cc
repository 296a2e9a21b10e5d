#include "tracer/site/site_table.h"

#include <set>
#include <string>
#include <vector>

#include "absl/hash/hash.h"
#include "gtest/gtest.h"

namespace nanhound {
namespace {

constexpr char kLibrary[] = "/env/site-packages/torch/nn/functional.py";

SiteTable::NewFrame FrameAt(const std::string& file, int line) {
  pb::Frame frame;
  frame.set_file(file);
  frame.set_line(line);
  return {absl::HashOf(file, line), frame};
}

// A library's line, called from `line` of a recursive function of the user's,
// which has taken the branches that the bits of `path` give.
uint32_t AddRecursion(SiteTable& table, int line, int path) {
  std::vector frames = {FrameAt(kLibrary, 1), FrameAt("model.py", line)};
  for (int bit = 0; bit < 12; ++bit) {
    frames.push_back(FrameAt("model.py", 100 + (path >> bit & 1)));
  }
  return table.AddStack(absl::HashOf(line, path), frames).id;
}

TEST(SiteTableTest, EverNewPathsToOneLineTakeBoundedRoomAndKeepTheirSite) {
  SiteTable table;
  const OpContext first{.own = {.stack = AddRecursion(table, 7, 0)}};
  std::set<uint32_t> ids;
  for (int path = 1; path < 4096; ++path) {
    const OpContext context{.own = {.stack = AddRecursion(table, 7, path)}};
    ids.insert(context.own.stack);
    const pb::Site site = table.SiteOf(context);
    ASSERT_EQ(site.frame().file(), kLibrary);
    ASSERT_EQ(site.source().line(), 7);
    ASSERT_EQ(table.SiteKey(context), table.SiteKey(first));
  }
  EXPECT_LE(ids.size(), 256);
  EXPECT_EQ(table.Frames(first.own.stack).size(), 14);
  EXPECT_EQ(table.Frames(AddRecursion(table, 7, 4096)).size(), 2);
  // Another line still gets its whole stack.
  EXPECT_EQ(table.Frames(AddRecursion(table, 8, 0)).size(), 14);
}

TEST(SiteTableTest, ACutStackKeepsNoNewKeys) {
  SiteTable table;
  for (int path = 0; path < 300; ++path) AddRecursion(table, 7, path);
  const SiteTable::NewFrame caller = FrameAt("<string>", 1);
  const SiteTable::AddedStack added =
      table.AddStack(1, {FrameAt(kLibrary, 1), FrameAt("model.py", 7), caller});
  EXPECT_NE(added.id, 0);
  EXPECT_FALSE(added.kept_keys);
  EXPECT_FALSE(table.HasFrame(caller.key));
  EXPECT_EQ(table.FindStack(1), 0);
}

TEST(SiteTableTest, AFullTableCountsWhatItLosesAndStillKnowsItsLines) {
  SiteTable table;
  AddRecursion(table, 7, 0);
  int line = 1;
  while (table.AddStack(line, {FrameAt("generated.py", line)}).id != 0) ++line;
  EXPECT_GT(line, 100'000);
  EXPECT_EQ(table.lost_stacks(), 1);
  const OpContext known{.own = {.stack = AddRecursion(table, 7, 1)}};
  EXPECT_EQ(table.SiteOf(known).source().line(), 7);
}

}  // namespace
}  // namespace nanhound
