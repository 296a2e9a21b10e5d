#include "tools/cli/report/text_report.h"

#include <string>
#include <utility>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/tools/sample_run.h"
#include "tools/cli/report/headline.h"

namespace nanhound {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

std::string TextOf(const pb::Finding& finding) {
  SampleRun run;
  run.Add(finding);
  return run.Text();
}

std::string TextOf(const std::string& finding) {
  return TextOf(ParseFinding(finding));
}

TEST(TextReportTest, TellsAnOverflowFromOriginToDamage) {
  SampleRun run;
  run.Add(run.WithSavedMul(LlamaOverflow()));
  EXPECT_EQ(
      run.Text(),
      R"(nanhound: the loss became NaN at step 7. Cause: fp16 overflow in the forward pass.

  origin   aten::mul in model.layers.2.mlp (LlamaMLP), float16 under autocast
           modeling_llama.py:175  self.down_proj(gate * up)
           called from train.py:16
  values   292 * 292 = 85264, and float16 ends at 65504
           1 of 2048 elements, at [2, 4, 7] of [4, 8, 64]; both inputs are finite
  path     +inf  layers.2.mlp              mul
           +inf  layers.2.mlp.down_proj    mm
           NaN   layers.3.input_layernorm  mul (inf * 0)
           NaN   the loss
  ignored  GradScaler's overflows in steps 0-6
  next     nanhound replay nanhound-out
)");
}

TEST(TextReportTest, CleanRunIsOneLine) {
  SampleRun run;
  run.Add(ParseSummary("finished: true steps: 40 coverage { ops: 48210 }"));
  EXPECT_EQ(run.Text(), "nanhound: no findings in 48210 ops over 40 steps.\n");
}

TEST(TextReportTest, NamesGapsAndAnUnfinishedTrace) {
  SampleRun run;
  run.Add(ParseSummary(R"(coverage { ops: 5 unchecked {
      what: "compiled kernels" count: 3 remedy: "use --eager" } })"));
  EXPECT_THAT(run.Text(),
              AllOf(HasSubstr("compiled kernels (3 times); use --eager"),
                    HasSubstr("is unfinished: process 42 was killed")));
}

TEST(TextReportTest, ABlindingGapIsTheLastLineWithOrWithoutFindings) {
  for (const bool has_finding : {false, true}) {
    SampleRun run(/*rank=*/1, /*world_size=*/2);
    if (has_finding) run.Add(LlamaOverflow());
    run.Add(ParseSummary(R"(finished: true coverage { ops: 5 unchecked {
        what: "all later ops" remedy: "do this" blinding: true } })"));
    EXPECT_THAT(
        run.Text(),
        AllOf(testing::EndsWith("nanhound: the run was not fully checked. "
                                "Missed: on rank 1, all later ops; do this.\n"),
              testing::Not(HasSubstr("no findings"))));
  }
}

TEST(HeadlineTest, NamesEachDamage) {
  for (const auto& [damage, phrase] : {
           std::pair("type: NONE", "a non-finite value appeared"),
           {"type: PARAMETER name: 'w' census { neg_inf: 1 }",
            "parameter w became -inf"},
           {"type: OPTIMIZER_STATE name: 'v'",
            "optimizer state v became non-finite"},
           {"type: BUFFER name: 'var' census { nan: 1 }",
            "buffer var became NaN"},
           {"type: SKIPPED_STEPS skipped_steps: 8",
            "GradScaler had skipped 8 steps in a row"},
           {"type: OP_ERROR site { op: 'a::b' }", "a::b raised an error"},
           {"type: DEVICE_ASSERT", "an op hit a device-side assert"},
           {"type: EXCEPTION", "the program raised an exception"},
           {"type: MODULE_OUTPUT census { nan: 1 }",
            "the model's output became NaN"},
           {"type: VANISHED", "an overflow may have changed results silently"},
           {"type: LEFT_PROCESS", "a non-finite value went to other processes"},
       }) {
    EXPECT_EQ(
        DamagePhrase(ParseFinding(std::string("damage {") + damage + "}")),
        std::string(phrase) + " at step 0");
  }
}

TEST(HeadlineTest, NamesEachCause) {
  for (const auto& [finding, phrase] : {
           std::pair("kind: KIND_INF site { op: 'aten::log' }",
                     "the logarithm of zero in the forward pass"),
           {"kind: KIND_INF site { op: 'aten::_foreach_addcdiv_' phase: 2 }",
            "a division by zero in the optimizer step"},
           {"kind: KIND_NAN site { op: 'aten::sqrt' phase: BACKWARD }",
            "an invalid sqrt in the backward pass"},
           {"kind: KIND_BAD_INPUT step: 2 damage { type: LOSS step: 3 }",
            "an input that was already non-finite in the forward pass of step "
            "2"},
           {"kind: KIND_FP16_RANGE dtype: 'bfloat16'",
            "a large bf16 result in the forward pass"},
           {"kind: KIND_NAN received: true",
            "a non-finite value from another process in the forward pass"},
       }) {
    EXPECT_EQ(CausePhrase(ParseFinding(finding)), phrase);
  }
}

TEST(TextReportTest, BackwardOpGivesItsForwardLine) {
  EXPECT_THAT(
      TextOf(R"(kind: KIND_INF
        site { op: "aten::div" phase: BACKWARD forward_op: "aten::sqrt"
               node: "SqrtBackward0" source { file: "t.py" line: 9 text: 'd.sqrt()' } }
        element { value: inf operands { value: 1 } operands { value: 0 } })"),
      AllOf(HasSubstr("gradient of aten::sqrt (SqrtBackward0), whose forward "
                      "line is\n           t.py:9  d.sqrt()"),
            HasSubstr("1 / 0 = +inf")));
}

TEST(TextReportTest, CustomBackwardGivesBothLines) {
  EXPECT_THAT(TextOf(R"(kind: KIND_NAN
        site { op: "aten::mul" phase: BACKWARD source { file: "t.py" line: 9 } }
        forward_stack { file: "function.py" line: 500 }
        forward_stack { file: "t.py" line: 30 user: true })"),
              AllOf(HasSubstr("t.py:9"), HasSubstr("called from t.py:30")));
}

TEST(TextReportTest, KernelLaunchedByAHelperGivesTheHelpersCaller) {
  const std::string launch = R"(kind: KIND_NAN outside_dispatcher: true
        site { op: "my_kernel" source { file: "t.py" line: 9 } }
        stack { file: "t.py" line: 9 user: true })";
  EXPECT_THAT(TextOf(launch + R"(stack { file: "t.py" line: 30 user: true })"),
              HasSubstr("t.py:9\n           called from t.py:30"));
  EXPECT_THAT(TextOf(launch + R"(stack { file: "module.py" line: 1700 })"),
              Not(HasSubstr("called from")));
}

TEST(TextReportTest, OptimizerOpNamesItsParameterAndOperands) {
  EXPECT_THAT(TextOf(R"(kind: KIND_INF parameter: "0.weight"
        site { op: "aten::addcdiv_" phase: OPTIMIZER }
        element { value: -inf operands { name: "self" value: 1 }
                  operands { name: "tensor2" value: 0 } })"),
              AllOf(HasSubstr("updating parameter 0.weight"),
                    HasSubstr("addcdiv(self=1, tensor2=0) = -inf")));
}

TEST(TextReportTest, MixedDtypesSayWhoMadeEachAndWhatToCast) {
  EXPECT_THAT(
      TextOf(
          R"(kind: KIND_OP_ERROR site { op: "torchvision::roi_align" }
        failure { message: "Expected Half" autocast_rule: true device_type: "cuda"
          dtypes { argument: "input" dtype: "float16" autocast: true
                   site { op: "aten::convolution" source { file: "t.py" line: 3 } } }
          dtypes { argument: "rois" dtype: "float32" } })"),
      AllOf(HasSubstr("Cause: mixed dtypes"),
            HasSubstr("input  float16  from aten::convolution at t.py:3, under "
                      "autocast"),
            HasSubstr("off at this op, but the op has an autocast rule "
                      "for cuda"),
            HasSubstr("cast input with .to(torch.float32), to match rois"),
            HasSubstr("inside the autocast block")));
}

TEST(TextReportTest, InPlaceOpKeepsItsTargetsDtype) {
  EXPECT_THAT(TextOf(R"(kind: KIND_OP_ERROR site { op: "aten::index_put_" }
        failure { dtypes { argument: "self" dtype: "float16" }
                  dtypes { argument: "values" dtype: "float32" } })"),
              HasSubstr("cast values with .to(torch.float16)"));
}

TEST(TextReportTest, DeviceAssertGivesIndexBoundAndKernel) {
  EXPECT_THAT(TextOf(R"(kind: KIND_OP_ERROR damage { type: DEVICE_ASSERT }
        failure { kernels: "nll_loss_kernel"
                  bad_index { argument: "target" value: 10 position: 3 high: 10 } })"),
              AllOf(HasSubstr("target holds 10 at flat position 3, and valid "
                              "indices are in [0, 10)"),
                    HasSubstr("kernel   nll_loss_kernel")));
}

TEST(TextReportTest, ProgramErrorSaysWhetherANumericFaultCameFirst) {
  const pb::Finding error = ParseFinding(R"(id: 1 time_ns: 200 step: 9
      kind: KIND_PROGRAM_ERROR site { source { file: "t.py" line: 5 } }
      failure { exception_type: "KeyError" message: "'x'" }
      environment { packages { key: "mmdet" value: "3.3" } })");
  EXPECT_THAT(TextOf(error),
              AllOf(HasSubstr("origin   t.py:5"), HasSubstr("KeyError: 'x'"),
                    HasSubstr("mmdet 3.3, torch 2.11.0"),
                    HasSubstr("no numeric fault came before")));

  SampleRun run;
  run.Add(LlamaOverflow());
  run.Add(error);
  EXPECT_THAT(run.Text(),
              HasSubstr("a numeric fault came before this error: finding 0"));
}

TEST(TextReportTest, GivesRankRepeatsCutsAndLinks) {
  SampleRun run(/*rank=*/1, /*world_size=*/2);
  run.Add(LlamaOverflow());
  run.Add(
      ParseFinding("id: 1 step: 8 follows: 0 slice { origin: 99 cuts: "
                   "'Cut at op 3.' }"));
  run.Add(ParseSummary("repeats { finding: 0 count: 12 last_step: 30 }"));
  EXPECT_THAT(run.Text(),
              AllOf(HasSubstr("born on rank 1 of 2 (node)"),
                    HasSubstr("12 times, last at step 30"),
                    HasSubstr("follows  finding 0"), HasSubstr("Cut at op 3."),
                    HasSubstr("--finding 1 nanhound-out")));
}

TEST(TextReportTest, ListsFindingsBeyondTheFirstFew) {
  SampleRun run;
  pb::Finding finding = LlamaOverflow();
  for (int id = 0; id < 5; ++id) {
    finding.set_id(id);
    run.Add(finding);
  }
  EXPECT_THAT(run.Text(), AllOf(HasSubstr("2 more findings"),
                                HasSubstr("4  incident  overflow  step 7")));
}

TEST(TextReportTest, ControlCharactersDoNotReachTheTerminal) {
  SampleRun run;
  run.Add(ParseFinding(
      R"(kind: KIND_OVERFLOW dtype: "\033" parameter: "\033"
      site { op: "\033" module: "\033" source { file: "\033" text: "a\033" } }
      damage { type: BUFFER name: "\033" } notes: "\033" ignored: "\033"
      path { site { module: "\033" } } stack { file: "\033" function: "\033" }
      failure { message: "\033" kernels: "\033" dtypes { argument: "\033" } }
      environment { gpu: "\033" packages { key: "\033" } }
      slice { ops { arguments { name: "\033" tensor { dtype: "\033" } } } })"));
  const std::string text = TextReport(
      run.Open(), {.environment = true, .stack = true, .tensors = true});
  EXPECT_THAT(text, AllOf(HasSubstr("\\x1b"), Not(HasSubstr("\033"))));
}

}  // namespace
}  // namespace nanhound
