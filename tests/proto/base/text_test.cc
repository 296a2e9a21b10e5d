#include "proto/base/text.h"

#include <string>

#include "tests/proto/trace_testing.h"
#include "utf8.h"

namespace nanhound {
namespace {

TEST(ValidUtf8Test, KeepsEveryCharacter) {
  for (char32_t c = 0; c <= 0x10FFFF; ++c) {
    if (c >= 0xD800 && c <= 0xDFFF) continue;
    std::string text;
    utf8::append(c, text);
    ASSERT_EQ(ValidUtf8(text), text);
  }
}

TEST(ValidUtf8Test, ReplacesEachInvalidSequence) {
  EXPECT_EQ(ValidUtf8("caf\xe9!?"), "caf\uFFFD!?");
  for (const char* bytes :
       {"\xe2\x82", "\xc0\x9b", "\xed\xa0\x80", "\xf4\x90\x80\x80"}) {
    EXPECT_EQ(ValidUtf8(bytes), "\uFFFD");
  }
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
