#include <string>

#include "gmock/gmock.h"
#include "google/protobuf/text_format.h"
#include "gtest/gtest.h"
#include "proto/io/saved_replay.h"
#include "tests/tools/sample_run.h"
#include "tools/cli/report/html/page.h"

namespace nanhound {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

std::string PageOf(SampleRun& run) { return HtmlReport(run.Open(), {"out"}); }

std::string JsonPath(SampleRun& run) {
  return ReplayResultPath(run.Open().findings[0]);
}

void LeaveReplayResult(SampleRun& run, const std::string& text) {
  pb::Replay replay;
  ASSERT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &replay));
  ASSERT_TRUE(WritePrivateFile(SavedReplayPath(JsonPath(run)),
                               replay.SerializeAsString())
                  .ok());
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
  LeaveReplayResult(run, R"(verdict: "overflow" runs: ["recorded", "fp32"]
      rows { site { op: "aten::mul" }
             results { run: "recorded" census { max_abs: 9 pos_inf: 1 }
                       relative_error: inf }
             results { run: "fp32" census { max_abs: 90000 } } })");
  EXPECT_THAT(PageOf(run), AllOf(HasSubstr("fp32: largest"), HasSubstr("90000"),
                                 HasSubstr(">1 Inf<")));
}

TEST(HtmlReportTest, SurvivesAReplayResultOfTheWrongShape) {
  SampleRun run;
  run.Add(LlamaOverflow());
  LeaveReplayResult(run, R"(reason: "kept" origin: 9 divergence: 4000000000
      runs: "fp32" rows {})");
  EXPECT_THAT(PageOf(run), HasSubstr("kept"));
  ASSERT_TRUE(WritePrivateFile(SavedReplayPath(JsonPath(run)), "\xff").ok());
  EXPECT_THAT(PageOf(run), HasSubstr("is damaged"));
}

TEST(HtmlReportTest, AReplayThatLeftOnlyJsonIsToBeRunAgain) {
  SampleRun run;
  run.Add(LlamaOverflow());
  ASSERT_TRUE(WritePrivateFile(JsonPath(run), R"({"schema":1})").ok());
  EXPECT_THAT(PageOf(run), AllOf(HasSubstr("<h1>The loss became NaN"),
                                 HasSubstr("Run `nanhound replay` again")));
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
  LeaveReplayResult(run, R"(verdict: "<x>" reason: "<x>" runs: "<x>"
      rows { site { op: "<x>" module: "<x>" } results { run: "<x>" error: "<x>" } }
      remedies { text: "<x>" })");
  EXPECT_THAT(PageOf(run),
              AllOf(HasSubstr("&quot;&#39;&amp;&lt;x&gt;"),
                    Not(HasSubstr("<x")), Not(HasSubstr("<script"))));
}

}  // namespace
}  // namespace nanhound
