#include <filesystem>
#include <string>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/tools/sample_run.h"
#include "tools/cli/commands/commands.h"
#include "tools/cli/process/process.h"
#include "tools/cli/tensors/repro_script.h"

namespace nanhound {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;

class ExportTest : public ::testing::Test {
 protected:
  absl::Status Export(bool tensors_only = false) {
    run_.Add(finding_);
    return ExportCommand({.folder = out_,
                          .tensors_only = tensors_only,
                          .paths = {run_.folder()}})
        .status();
  }

  // What it printed; for one that is to fail, on stderr.
  std::string RunScript(int status = 0) {
    const auto log = PrivateFile::Create(out_ / "log").value();
    Launch launch = {.command = {NANHOUND_PYTHON, out_ / "repro.py"}};
    (status == 0 ? launch.stdout_fd : launch.stderr_fd) = log.fd();
    EXPECT_EQ(RunToEnd(launch).value().status, status);
    return ReadFile(out_ / "log").value();
  }

  SampleRun run_;
  const fs::path out_ = run_.folder() / "out";
  pb::Finding finding_ = run_.WithSavedMul(LlamaOverflow());
  pb::Op& op_ = *finding_.mutable_slice()->mutable_ops(0);
};

TEST_F(ExportTest, ScriptOverflowsAsRecordedAndNotInFloat32) {
  ASSERT_EQ(Export(), absl::OkStatus());
  EXPECT_EQ(RunScript(),
            "as recorded: torch.float16 [2, 2]: 0 NaN, 1 Inf, largest finite "
            "magnitude 9\n"
            "in float32: torch.float32 [2, 2]: 0 NaN, 0 Inf, largest finite "
            "magnitude 90000\n");
}

TEST_F(ExportTest, ScriptKeepsAliasing) {
  op_.mutable_site()->set_op("aten::is_set_to");
  op_.clear_overload();
  *op_.mutable_arguments(1) = op_.arguments(0);
  op_.mutable_arguments(1)->set_name("tensor");
  ASSERT_EQ(Export(), absl::OkStatus());
  EXPECT_EQ(RunScript(), "as recorded: True\nin float32: True\n");
}

TEST_F(ExportTest, TextStaysAStringInTheScript) {
  op_.mutable_site()->set_op("aten::div");
  op_.set_overload("Tensor_mode");
  pb::Argument& mode = *op_.add_arguments();
  mode.set_name("rounding_mode");
  mode.set_text("é\"+str(6*7)+\"\\$0");
  ASSERT_EQ(Export(), absl::OkStatus());
  EXPECT_THAT(RunScript(), HasSubstr("found '" + mode.text() + "'"));
}

TEST_F(ExportTest, FilesAreForTheOwnerOnly) {
  ASSERT_EQ(Export(), absl::OkStatus());
  for (const char* name : {"inputs.safetensors", "outputs.safetensors"}) {
    EXPECT_EQ(fs::status(out_ / name).permissions(),
              fs::perms::owner_read | fs::perms::owner_write);
  }
}

TEST_F(ExportTest, DoesNotOverwriteAnEditedScript) {
  fs::create_directory(out_);
  ASSERT_TRUE(WritePrivateFile(out_ / "repro.py", "mine").ok());
  EXPECT_TRUE(absl::IsAlreadyExists(Export()));
  EXPECT_EQ(ReadFile(out_ / "repro.py").value(), "mine");
}

TEST_F(ExportTest, RefusesNamesThatAreNotSafeOperators) {
  for (const char* name :
       {"aten::mul;print(1)", "aten::mul.Tensor", "mul", "__class__::mul",
        "aten::from_file", "c10d::allreduce_"}) {
    op_.mutable_site()->set_op(name);
    EXPECT_FALSE(ReproScript(finding_.slice(), op_).ok()) << name;
  }
}

TEST_F(ExportTest, RefusesCodeInAConstant) {
  pb::Argument& argument = *op_.add_arguments();
  argument.set_name("extra");
  argument.set_dtype("float16, print(1)");
  EXPECT_FALSE(ReproScript(finding_.slice(), op_).ok());
  argument.set_layout("strided, print(1)");
  EXPECT_FALSE(ReproScript(finding_.slice(), op_).ok());
  argument.set_memory_format("channels_last, print(1)");
  EXPECT_FALSE(ReproScript(finding_.slice(), op_).ok());
}

TEST_F(ExportTest, AGraphCallsOnlyOperators) {
  pb::Op& node = *finding_.mutable_compiled_graph()->add_nodes();
  node.mutable_site()->set_op("operator::call");
  EXPECT_FALSE(
      GraphScript(finding_.slice(), op_, finding_.compiled_graph()).ok());
  node.mutable_site()->set_op("load_library::__self__");
  node.set_overload("import_module");
  node.add_arguments()->set_text("this");
  ASSERT_EQ(Export(), absl::OkStatus());
  EXPECT_THAT(RunScript(1), HasSubstr("is not an operator"));
}

TEST_F(ExportTest, AGraphGivesTheCompilerNoText) {
  pb::CompiledGraph graph;
  pb::Op& node = *graph.add_nodes();
  node.mutable_site()->set_op("aten::_assert_async");
  node.add_arguments()->set_text("\"); abort(); (\"");
  EXPECT_THAT(GraphScript(finding_.slice(), op_, graph).value(),
              HasSubstr("_assert_async.default(\"\")"));
}

TEST_F(ExportTest, RefusesAStorageOutOfRange) {
  op_.mutable_arguments(0)->mutable_tensor()->set_storage(7);
  EXPECT_THAT(Export().ToString(), HasSubstr("storage of self is missing"));
}

TEST_F(ExportTest, TensorsOfARefusedOpCanStillBeExported) {
  op_.mutable_site()->set_op("c10d::allreduce_");
  ASSERT_EQ(Export(/*tensors_only=*/true), absl::OkStatus());
  EXPECT_TRUE(fs::exists(out_ / "inputs.safetensors"));
  EXPECT_FALSE(fs::exists(out_ / "repro.py"));
}

}  // namespace
}  // namespace nanhound
