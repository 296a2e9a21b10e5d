#include "tools/cli/report/json_report.h"

#include "gtest/gtest.h"
#include "nlohmann/json.hpp"
#include "proto/print/json.h"
#include "tests/tools/sample_run.h"

namespace nanhound {
namespace {

TEST(JsonReportTest, HoldsTheFixedFields) {
  SampleRun run(/*rank=*/3, /*world_size=*/4);
  run.Add(run.WithSavedMul(LlamaOverflow()));
  run.Add(ParseSummary(R"(finished: true steps: 8 coverage {
      ops: 48210 unchecked { what: "a" count: 2 remedy: "b" } })"));
  Json json = Json::parse(JsonReport(run.Open(), nullptr));

  EXPECT_EQ(json["schema"], 1);
  EXPECT_EQ(json["finished"], true);
  EXPECT_EQ(json["coverage"]["ops"], 48210);
  EXPECT_EQ(json["coverage"]["unchecked"].dump(),
            R"([{"what":"a","count":2,"remedy":"b","blinding":false}])");
  EXPECT_EQ(json["complete"], true);
  Json& finding = json["findings"][0];
  EXPECT_EQ(finding["severity"], "incident");
  EXPECT_EQ(finding["kind"], "overflow");
  EXPECT_EQ(finding["op"], "aten::mul");
  EXPECT_EQ(finding["phase"], "forward");
  EXPECT_EQ(finding["step"], 7);
  EXPECT_EQ(finding["rank"], 3);
  EXPECT_EQ(finding["module"], "model.layers.2.mlp");
  EXPECT_EQ(finding["source"]["file"], "/work/train.py");
  EXPECT_EQ(finding["source"]["line"], 16);
  EXPECT_EQ(finding["damage"]["type"], "loss");
  EXPECT_EQ(finding["environment"]["versions"]["torch"], "2.11.0");
  EXPECT_EQ(finding["tensors"][2]["name"], "out.0");
}

TEST(JsonReportTest, NonFiniteNumbersAreStringsAndAbsentOnesNull) {
  SampleRun run;
  run.Add(ParseFinding("element { value: -inf operands { value: inf } }"));
  run.Add(ParseSummary("last_loss: nan"));
  Json json = Json::parse(JsonReport(run.Open(), nullptr));

  EXPECT_EQ(json["last_loss"], "nan");
  Json& element = json["findings"][0]["element"];
  EXPECT_EQ(element["value"], "-inf");
  EXPECT_EQ(element["operands"][0]["value"], "inf");
  EXPECT_TRUE(element.at("true_value").is_null());
}

TEST(JsonTest, OutputIsAscii) {
  EXPECT_EQ(ErrorJson("\xc2\x9b\xff"), "{\"error\":\"\\u009b\\ufffd\"}\n");
}

TEST(JsonTest, RefusesDeepNesting) {
  SampleRun run;
  const std::string path = run.folder() / "deep.json";
  ASSERT_TRUE(WritePrivateFile(path, "{\"a\":" + std::string(100000, '[') +
                                         std::string(100000, ']') + "}")
                  .ok());
  EXPECT_FALSE(ReadJson(path).ok());
}

}  // namespace
}  // namespace nanhound
