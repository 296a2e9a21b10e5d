#include "proto/base/text.h"

#include <string>

#include "proto/utf.h"
#include "tests/proto/trace_testing.h"

namespace nanhound {
namespace {

TEST(ValidUtf8Test, KeepsEveryCharacter) {
  for (char32_t c = 0; c <= 0x10FFFF; ++c) {
    if (c >= 0xD800 && c <= 0xDFFF) continue;
    std::string text;
    AppendUtf8(c, text);
    absl::string_view rest = text;
    ASSERT_TRUE(ConsumeUtf8(rest) == c && rest.empty()) << uint32_t{c};
    ASSERT_EQ(ValidUtf8(text), text);
  }
}

TEST(ValidUtf8Test, ReplacesEachInvalidByte) {
  EXPECT_EQ(ValidUtf8("caf\xe9!"), "caf\uFFFD!");
  EXPECT_EQ(ValidUtf8("\xe2\x82"), "\uFFFD\uFFFD");
  EXPECT_EQ(ValidUtf8("\xc0\x9b"), "\uFFFD\uFFFD");
  EXPECT_EQ(ValidUtf8("\xed\xa0\x80"), "\uFFFD\uFFFD\uFFFD");
  EXPECT_EQ(ValidUtf8("\xf4\x90\x80\x80"), "\uFFFD\uFFFD\uFFFD\uFFFD");
}

TEST(PrintableTest, LeavesOrdinaryTextAlone) {
  EXPECT_EQ(Printable("größe 日本 😀 a\\b"), "größe 日本 😀 a\\b");
}

TEST(PrintableTest, EscapesWhatATerminalWouldObey) {
  EXPECT_EQ(Printable("a\r\n\t\x1b[2J\x7f"), R"(a\r\n\t\x1b[2J\x7f)");
  EXPECT_EQ(Printable(std::string(1, '\0')), R"(\x00)");
  EXPECT_EQ(Printable("\xc2\x9b \x9b"), "\\x9b \uFFFD");
  EXPECT_EQ(Printable("\u202e\u202c\u2066\u2069\u2028"),
            "\\u202e\\u202c\\u2066\\u2069\\u2028");
}

}  // namespace
}  // namespace nanhound
