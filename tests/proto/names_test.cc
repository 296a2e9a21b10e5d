#include "proto/names.h"

#include "tests/proto/trace_testing.h"

namespace nanhound {
namespace {

TEST(NameTest, GivesTheWordsOfTheJsonOutput) {
  EXPECT_EQ(Name(pb::OPTIMIZER), "optimizer");
  EXPECT_EQ(Name(pb::KIND_BAD_INPUT), "bad_input");
  EXPECT_EQ(Name(pb::INCIDENT), "incident");
  EXPECT_EQ(Name(static_cast<pb::Kind>(99)), "unknown");
}

TEST(IsNumericTest, LeavesOutErrorsAndRangeWarnings) {
  for (int kind = pb::Kind_MIN; kind <= pb::Kind_MAX; ++kind) {
    EXPECT_EQ(IsNumeric(static_cast<pb::Kind>(kind)),
              (kind >= pb::KIND_OVERFLOW && kind <= pb::KIND_BAD_INPUT) ||
                  kind == pb::KIND_TRANSIENT || kind == pb::KIND_UNLOCATED);
  }
}

TEST(PlaceTest, IsThePrintableBaseNameAndLine) {
  EXPECT_EQ(Place(Parse<pb::Frame>(R"(file: '/a/t\n.py' line: 21)")),
            R"(t\n.py:21)");
  EXPECT_EQ(Place(Parse<pb::Frame>("line: 21")), "");
}

TEST(OpFamilyTest, StripsOneUnderscoreButNotFromDunderNames) {
  EXPECT_EQ(OpFamily("aten::add_"), "aten::add");
  EXPECT_EQ(OpFamily("aten::_foreach_add"), "aten::_foreach_add");
  EXPECT_EQ(OpFamily("aten::__iand__"), "aten::__iand__");
  EXPECT_EQ(OpFamily(""), "");
}

}  // namespace
}  // namespace nanhound
