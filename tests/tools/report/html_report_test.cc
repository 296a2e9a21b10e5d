#include <string>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/tools/sample_run.h"
#include "tools/cli/report/html/page.h"

namespace nanhound {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

std::string PageOf(SampleRun& run) { return HtmlReport(run.Open(), {"out"}); }

void LeaveReplayResult(SampleRun& run, const std::string& json) {
  ASSERT_TRUE(
      WritePrivateFile(ReplayResultPath(run.Open().findings[0]), json).ok());
}

TEST(HtmlReportTest, MapsTheBadElement) {
  SampleRun run;
  run.Add(run.WithSavedMul(LlamaOverflow()));
  EXPECT_THAT(PageOf(run),
              AllOf(HasSubstr("<h1>The loss became NaN at step 7</h1>"),
                    HasSubstr(R"(<rect class="inf" x="0" y="0")"),
                    HasSubstr("1 of 4 elements in output 0")));
}

TEST(HtmlReportTest, ChartsTheOriginsHistoryAgainstTheLimit) {
  SampleRun run;
  run.Add(LlamaOverflow());
  pb::Summary summary =
      ParseSummary("history { steps: [0, 3, 5, 6] max_abs: [10, nan, 30000] }");
  *summary.mutable_history(0)->mutable_site() = LlamaOverflow().site();
  run.Add(summary);
  EXPECT_THAT(PageOf(run),
              AllOf(HasSubstr("<polyline"), HasSubstr("limit 65504"),
                    Not(HasSubstr("nan,"))));
}

TEST(HtmlReportTest, ShowsTheReplay) {
  SampleRun run;
  run.Add(LlamaOverflow());
  LeaveReplayResult(run, R"({"verdict": "overflow", "rows": [
      {"op": "aten::mul", "origin": true, "runs": {
         "recorded": {"max_abs": 9, "relative_error": "inf", "pos_inf": 1},
         "fp32": {"max_abs": 90000, "relative_error": 0}}}]})");
  EXPECT_THAT(PageOf(run), AllOf(HasSubstr("fp32: largest"), HasSubstr("90000"),
                                 HasSubstr(">1 Inf<")));
}

TEST(HtmlReportTest, SurvivesAReplayResultOfTheWrongShape) {
  SampleRun run;
  run.Add(LlamaOverflow());
  LeaveReplayResult(run, R"({"reason": "kept", "verdict": 1, "rows":
      [3, [], {"op": {}, "source": 1, "runs": {"fp32": "x"}}]})");
  EXPECT_THAT(PageOf(run), HasSubstr("kept"));
}

TEST(HtmlReportTest, HealthyRunListsTheLeastHeadroomFirst) {
  SampleRun run;
  run.Add(ParseSummary(R"(finished: true coverage { ops: 9 }
      history { site { op: "a::roomy" } steps: 0 max_abs: 1 }
      history { site { op: "b::tight" } steps: [0, 1] max_abs: [5, 32752] })"));
  const std::string page = PageOf(run);
  EXPECT_THAT(page, AllOf(HasSubstr("2.0 ×"), HasSubstr("a::roomy")));
  EXPECT_LT(page.find("b::tight"), page.find("a::roomy"));
}

TEST(HtmlReportTest, TextFromATraceStaysText) {
  SampleRun run;
  run.Add(ParseFinding(R"(kind: KIND_NAN dtype: "<x>" parameter: "<x>"
      site { op: "<x>" module: "<x>" source { file: "<x>" text: "\"'&<x>" } }
      damage { type: BUFFER name: "</title><x>" } notes: "<x>"
      path { site { op: "<x>" module: "<x>" frame { file: "<x>" text: "<x>" } } }
      failure { message: "<x>" })"));
  run.Add(ParseSummary(R"(sampling: "<x>" environment { gpu: "<x>" }
      history { site { op: "<x>" module: "<x>" } steps: 0 max_abs: 1 }
      coverage { unchecked { what: "<x>" } })"));
  LeaveReplayResult(run, R"({"verdict": "<x>", "reason": "<x>", "rows": [
      {"op": "<x>", "module": "<x>", "runs": {"fp32": {"max_abs": "<x>"}}}]})");
  EXPECT_THAT(PageOf(run),
              AllOf(HasSubstr("&quot;&#39;&amp;&lt;x&gt;"),
                    Not(HasSubstr("<x")), Not(HasSubstr("<script"))));
}

}  // namespace
}  // namespace nanhound
