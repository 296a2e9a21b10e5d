#include "proto/io/fix.h"

#include <sys/stat.h>

#include <filesystem>
#include <string>

#include "tests/proto/trace_testing.h"

namespace nanhound {
namespace {

using ::testing::HasSubstr;

std::string Key(const std::string& site) {
  return FixKey(Parse<pb::Site>(site));
}

std::string Utf16(const std::u16string& text, bool big_endian) {
  std::string bytes;
  for (const char16_t unit : text) {
    bytes.push_back(static_cast<char>(big_endian ? unit >> 8 : unit));
    bytes.push_back(static_cast<char>(big_endian ? unit : unit >> 8));
  }
  return bytes;
}

class FixTest : public FolderTest {
 protected:
  absl::StatusOr<pb::Fix> Read(const std::string& bytes) {
    WriteFile(Path(), bytes);
    testing::internal::CaptureStderr();
    absl::StatusOr<pb::Fix> fix = ReadFix(Path());
    EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
    return fix;
  }
};

TEST(FixKeyTest, JoinsAnOpItsInPlaceFormAndItsBackward) {
  const std::string key =
      Key("op: 'aten::add' module: 'm' frame { file: '/a/t.py' line: 3 }");
  EXPECT_EQ(key, Key("op: 'aten::add_' module: 'm' source { line: 9 } "
                     "frame { file: '/b/t.py' line: 3 }"));
  EXPECT_EQ(key,
            Key("op: 'aten::mul' forward_op: 'aten::add_' node: 'N' "
                "phase: BACKWARD module: 'm' frame { file: 't.py' line: 3 }"));
}

TEST(FixKeyTest, TellsOpsModulesFilesAndLinesApart) {
  for (const char* other :
       {"op: 'x'", "module: 'x'", "frame { file: 'x' }", "frame { line: 1 }"}) {
    EXPECT_NE(Key(""), Key(other));
  }
  EXPECT_NE(Key("op: 'a' module: 'b'"), Key("op: 'ab'"));
}

TEST(FixSiteTest, IsTheForwardOpsSite) {
  const auto backward = Parse<pb::Site>(
      "op: 'mul' forward_op: 'pow' phase: BACKWARD node: 'N' module: 'm'");
  EXPECT_EQ(FixSite(backward).ShortDebugString(),
            Parse<pb::Site>("op: 'pow' module: 'm'").ShortDebugString());
  EXPECT_EQ(FixSite(Parse<pb::Site>("phase: OPTIMIZER")).phase(),
            pb::OPTIMIZER);
}

TEST_F(FixTest, RoundTripsAsIndentedJsonAndLeavesNoDraft) {
  const auto fix = Parse<pb::Fix>(
      "version: 1 fp32_sites { op: 'aten::mm' module_type: 'Größe<1>' }");
  WriteFile(Path(), "old");
  ASSERT_EQ(WriteFix(fix, Path()), absl::OkStatus());
  EXPECT_THAT(ReadFile(Path()), HasSubstr("\n \"fp32_sites\": ["));
  EXPECT_EQ(ReadFix(Path()).value().DebugString(), fix.DebugString());
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder_), {}), 1);
}

TEST_F(FixTest, WritesTheVersionIfItIsNotSet) {
  ASSERT_EQ(WriteFix({}, Path()), absl::OkStatus());
  EXPECT_EQ(ReadFix(Path()).value().version(), kFixVersion);
}

TEST_F(FixTest, WritesThroughALink) {
  WriteFile(Path("real"), "old");
  std::filesystem::create_symlink("real", Path());
  ASSERT_EQ(WriteFix({}, Path()), absl::OkStatus());
  EXPECT_TRUE(ReadFix(Path("real")).ok());
}

TEST_F(FixTest, RefusesPathsThatAreNoFile) {
  ASSERT_EQ(mkfifo(Path().c_str(), 0600), 0);
  EXPECT_THAT(WriteFix({}, Path()), FailsWith("not a regular file"));
  EXPECT_THAT(ReadFix(Path()).status(), FailsWith("not a regular file"));
  EXPECT_THAT(WriteFix({}, Path("no/fix")), FailsWith("No such file"));
}

TEST_F(FixTest, ReadsWhatWindowsEditorsSave) {
  const std::string utf8 =
      "{\r\n\"version\": 1,\r\n\"fp32_sites\": [{\"op\": \"é€😀\"}]}\r\n";
  const std::u16string utf16 =
      u"{\r\n\"version\": 1,\r\n\"fp32_sites\": [{\"op\": \"é€😀\"}]}\r\n";
  for (const std::string& bytes :
       {utf8, "\xef\xbb\xbf" + utf8, Utf16(utf16, false), Utf16(utf16, true),
        Utf16(u"\uFEFF" + utf16, false), Utf16(u"\uFEFF" + utf16, true)}) {
    EXPECT_EQ(Read(bytes).value().fp32_sites(0).op(), "é€😀");
  }
}

TEST_F(FixTest, NamesAMisspeltField) {
  EXPECT_THAT(Read(R"({"version": 1, "fp32_site": [{}]})").status(),
              FailsWith("fp32_site:"));
  EXPECT_THAT(
      Read(R"({"version": 1, "fp32_sites": [{"modul": "m"}]})").status(),
      FailsWith("modul:"));
  EXPECT_THAT(Read(R"({"verison": 1})").status(), FailsWith("verison"));
  EXPECT_THAT(Read(R"({"version": 2, "new": 1})").status(),
              FailsWith("newer fix version 2"));
}

TEST_F(FixTest, AFixThatChangedNoOpIsNamedWithItsSite) {
  ASSERT_EQ(WriteFix(Parse<pb::Fix>("fp32_sites { op: 'aten::mm' module: 'm' "
                                    "frame { file: 't.py' line: 3 } }"),
                     Path()),
            absl::OkStatus());
  auto summary = Parse<pb::Summary>("coverage { ops: 9 }");
  EXPECT_THAT(CheckFixWasUsed(Path(), summary), FailsWith(Path()));
  EXPECT_THAT(CheckFixWasUsed(Path(), summary), FailsWith("in m at t.py:3"));
  summary.set_promoted_ops(1);
  EXPECT_EQ(CheckFixWasUsed(Path(), summary), absl::OkStatus());
}

TEST_F(FixTest, NamesWhyAFileIsNoFix) {
  EXPECT_THAT(Read(R"({"version": 2})").status(),
              FailsWith("newer fix version 2"));
  EXPECT_THAT(Read("{}").status(), FailsWith("no \"version\""));
  EXPECT_THAT(Read("").status(), FailsWith("empty"));
  EXPECT_THAT(Read(std::string(17 << 20, ' ')).status(), FailsWith("limit"));
  for (const std::string& bytes :
       {std::string("{\"\xe9\": 1}"), std::string("\xff\xfe{"),
        Utf16({u'{', 0xD800}, false)}) {
    EXPECT_THAT(Read(bytes).status(), FailsWith("not UTF-8 or UTF-16"));
  }
  for (const std::string& bytes :
       {std::string(R"({"version": 1)"), std::string(R"({"version": "x"})"),
        std::string(R"({"version": 1, "fp32_sites": [{"op": "\ud800"}]})"),
        std::string("[1]"), std::string("1"),
        "{\"a\": " + std::string(100'000, '[')}) {
    EXPECT_THAT(Read(bytes).status(), FailsWith("is not a fix file"));
  }
}

}  // namespace
}  // namespace nanhound
