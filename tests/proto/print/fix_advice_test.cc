#include "proto/print/fix_advice.h"

#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "proto/print/fix_script.h"
#include "tests/proto/trace_testing.h"

namespace nanhound {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;

TEST(ModulePatternsTest, JoinsNamesThatDifferInOneNumber) {
  EXPECT_THAT(ModulePatterns({"h.7.f.1", "h.0.f.1", "head", "h.1.f.1",
                              "h.2.f.1", "h.2.f.0", "fc1", "fc2"}),
              ElementsAre("h.{0-2,7}.f.1", "head", "h.2.f.0", "fc1", "fc2"));
}

TEST(SiteGroupsTest, OneLineInEveryLayerIsOneEntry) {
  pb::Fix fix;
  for (int layer = 0; layer < 19; ++layer) {
    for (const char* op : {"aten::add", "aten::mul", "aten::add_"}) {
      pb::Site& site = *fix.add_fp32_sites() =
          Parse<pb::Site>("frame { file: '/lib/model.py' line: 21 }");
      site.set_op(op);
      site.set_module(absl::StrCat("layers.", layer));
    }
  }
  *fix.add_fp32_sites() = Parse<pb::Site>(
      "op: 'aten::mm' module: 'head' frame { file: '/torch/linear.py' }");
  EXPECT_THAT(
      SiteGroups(fix),
      ElementsAre("add, mul at model.py:21 in layers.{0-18}", "mm in head"));
}

TEST(PlainAdviceTest, NamesTheUsersLineAndNeverOneOfTorch) {
  const auto plain = Parse<pb::PlainFix>(R"(
      edits { needed: true site { op: 'aten::log'
          frame { file: '/torch/functional.py' line: 9 }
          source { file: 'train.py' line: 4 text: 'loss = f(x)' user: true } } }
      edits { needed: true site { op: 'aten::exp'
          frame { file: '/torch/functional.py' line: 7 }
          source { file: '/torch/functional.py' line: 7 } } }
      edits { site { phase: OPTIMIZER source { file: '/torch/adam.py' } } })");
  EXPECT_THAT(absl::StrJoin(PlainAdvice(plain), " "),
              AllOf(HasSubstr("At train.py:4, `loss = f(x)`"), HasSubstr("exp"),
                    HasSubstr("optimizer"), Not(HasSubstr("functional.py")),
                    Not(HasSubstr("adam.py"))));
}

TEST(FixScriptTest, TheProgramsTextStaysText) {
  pb::PlainFix plain;
  plain.add_fp32_modules("a\"\nimport os");
  for (int layer = 0; layer < 4; ++layer) {
    plain.add_fp32_modules(absl::StrCat("{x}.", layer));
  }
  pb::PlainFix::Edit& edit = *plain.add_edits();
  edit.set_needed(true);
  edit.mutable_site()->mutable_source()->set_file("t.py");
  edit.mutable_site()->mutable_source()->set_text("x\rimport os");
  EXPECT_THAT(FixScript(plain),
              AllOf(HasSubstr(R"("a\"\nimport os",)"),
                    HasSubstr(R"(f"{{x}}.{i}" for i in (0, 1, 2, 3))"),
                    HasSubstr(R"(x\rimport os)"), Not(HasSubstr("\r"))));
}

using WriteFixScriptTest = FolderTest;

TEST_F(WriteFixScriptTest, ReplacesOnlyItsOwnScript) {
  WriteFile(Path("train.py"), "mine");
  for (int time = 0; time < 2; ++time) {
    EXPECT_EQ(WriteFixScript({}, Path("train.json")).value(),
              Path("train_fix.py"));
  }
  EXPECT_EQ(ReadFile(Path("train.py")), "mine");
  EXPECT_EQ(WriteFixScript({}, Path("my-fix.json")).value(), Path("my_fix.py"));
}

}  // namespace
}  // namespace nanhound
