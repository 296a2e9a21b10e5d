#include <filesystem>
#include <initializer_list>
#include <iostream>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "proto/base/file.h"
#include "proto/base/status_macros.h"
#include "proto/base/text.h"
#include "proto/print/phrases.h"
#include "tools/cli/commands/commands.h"
#include "tools/cli/process/install.h"
#include "tools/cli/process/traced_program.h"

namespace nanhound {
namespace {

#ifdef NANHOUND_WITH_CUDA
constexpr bool kWithCuda = true;
#else
constexpr bool kWithCuda = false;
#endif

constexpr char kPrintGpus[] = R"(
import torch
for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
    print(torch.cuda.get_device_name(index))
)";

constexpr char kOverflow[] = R"(
import sys
import torch
x = torch.full((4,), 300.0, dtype=torch.float16, device=sys.argv[1], requires_grad=True)
(x * x).sum().backward()
)";

// Prints the outcome of one check, and returns whether it passed.
bool Tell(absl::string_view label, const absl::StatusOr<std::string>& outcome) {
  std::cout << absl::StrFormat(
                   "%-4s  %-7s %s", outcome.ok() ? "ok" : "FAIL", label,
                   Printable(outcome.ok() ? *outcome
                                          : outcome.status().message()))
            << std::endl;
  return outcome.ok();
}

absl::Status RequireFiles(const std::filesystem::path& folder,
                          std::initializer_list<const char*> files) {
  for (const char* file : files) {
    if (std::filesystem::exists(folder / file)) continue;
    return absl::NotFoundError(absl::StrCat(
        (folder / file).string(), " is missing; install nanhound again"));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> CheckFiles() {
  NANHOUND_RETURN_IF_ERROR(RequireFiles(
      PackageFolder(), {"lib/libnanhound.so", "lib/libnanhound_preload.so",
                        "_site/sitecustomize.py"}));
  return absl::StrCat("nanhound " NANHOUND_VERSION " in ",
                      PackageFolder().string());
}

absl::StatusOr<std::string> CheckTorch() {
  NANHOUND_ASSIGN_OR_RETURN(const TorchBuild build, FindTorchBuild());
  NANHOUND_RETURN_IF_ERROR(
      RequireFiles(build.folder, {"nanhound-replay", "libnanhound_tracer.so"}));
  return absl::StrCat(build.torch_version, ", with the build ",
                      build.folder.filename().string());
}

// `outcome` is what the child should have done; `log` holds what it printed.
absl::Status Failed(absl::string_view outcome, const Exit& exit,
                    const std::filesystem::path& log) {
  if (!exit.start_error.empty()) return absl::NotFoundError(exit.start_error);
  const std::string output(
      absl::StripAsciiWhitespace(ReadFile(log).value_or("")));
  return absl::InternalError(
      absl::StrCat("could not ", outcome, "; it ", Describe(exit), ": ",
                   output.substr(output.rfind('\n') + 1)));
}

// What a child printed on stdout, provided that it succeeded.
absl::StatusOr<std::string> Output(Launch launch, absl::string_view outcome,
                                   const std::filesystem::path& scratch) {
  NANHOUND_ASSIGN_OR_RETURN(const auto out,
                            PrivateFile::Create(scratch / "out"));
  NANHOUND_ASSIGN_OR_RETURN(const auto log,
                            PrivateFile::Create(scratch / "log"));
  launch.stdout_fd = out.fd();
  launch.stderr_fd = log.fd();
  NANHOUND_ASSIGN_OR_RETURN(const Exit exit, RunToEnd(launch));
  if (exit.status != 0) return Failed(outcome, exit, scratch / "log");
  NANHOUND_ASSIGN_OR_RETURN(const std::string text, ReadFile(scratch / "out"));
  return std::string(absl::StripAsciiWhitespace(text));
}

absl::StatusOr<std::string> CheckReplay(const std::filesystem::path& scratch) {
  NANHOUND_ASSIGN_OR_RETURN(const Launch launch, ReplayLaunch({"--help"}));
  NANHOUND_RETURN_IF_ERROR(
      Output(launch, "start nanhound-replay", scratch).status());
  return "nanhound-replay starts";
}

absl::StatusOr<std::vector<std::string>> FindGpus(
    const std::filesystem::path& scratch) {
  NANHOUND_ASSIGN_OR_RETURN(
      const std::string names,
      Output(PythonLaunch({"-c", kPrintGpus}), "import torch", scratch));
  std::vector<std::string> gpus =
      absl::StrSplit(names, '\n', absl::SkipEmpty());
  return gpus;
}

absl::StatusOr<std::string> CheckCuda(
    const absl::StatusOr<std::vector<std::string>>& gpus) {
  NANHOUND_RETURN_IF_ERROR(gpus.status());
  const std::string names = absl::StrJoin(*gpus, ", ");
  if (!kWithCuda && !names.empty()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "torch sees ", names,
        ", but only the CPU path was built; install nanhound's wheel, or "
        "put nvcc on PATH and build it again"));
  }
  return absl::StrCat(
      kWithCuda ? "the CUDA path is built" : "only the CPU path is built",
      "; torch sees ", names.empty() ? "no GPU" : names);
}

absl::StatusOr<std::string> CheckOverflow(
    const std::string& device, const std::filesystem::path& scratch) {
  const std::filesystem::path script = scratch / "overflow.py";
  NANHOUND_RETURN_IF_ERROR(WritePrivateFile(script, kOverflow));
  NANHOUND_ASSIGN_OR_RETURN(const auto log,
                            PrivateFile::Create(scratch / "log"));
  Launch launch = PythonLaunch({script, device});
  launch.stdout_fd = launch.stderr_fd = log.fd();
  pb::Options options;
  NANHOUND_ASSIGN_OR_RETURN(*options.mutable_output_dir(),
                            OptionPath(scratch / device));
  NANHOUND_ASSIGN_OR_RETURN(const TracedRun traced, RunTraced(options, launch));
  const std::vector<RunFinding>& findings = traced.run.findings;
  if (findings.empty() || findings[0].finding.kind() != pb::KIND_OVERFLOW ||
      findings[0].finding.site().op() != "aten::mul") {
    return Failed("find the overflow in a test program", traced.exit,
                  scratch / "log");
  }
  return absl::StrCat("a planted fp16 overflow was traced to ",
                      OpAtPlace(findings[0].finding.site()));
}

}  // namespace

absl::StatusOr<int> DoctorCommand() {
  NANHOUND_ASSIGN_OR_RETURN(const auto scratch, ScratchFolder::Create());
  bool healthy = Tell("files", CheckFiles());
  healthy &= Tell("torch", CheckTorch());
  if (!healthy) return 1;
  healthy &= Tell("replay", CheckReplay(scratch->path()));
  const auto gpus = FindGpus(scratch->path());
  const bool cuda_fits = Tell("gpu", CheckCuda(gpus));
  healthy &= cuda_fits;
  healthy &= Tell("cpu", CheckOverflow("cpu", scratch->path()));
  for (size_t i = 0; cuda_fits && i < gpus->size(); ++i) {
    const std::string device = absl::StrCat("cuda:", i);
    healthy &= Tell(device, CheckOverflow(device, scratch->path()));
  }
  return healthy ? 0 : 1;
}

}  // namespace nanhound
