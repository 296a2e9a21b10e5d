#include <filesystem>
#include <iostream>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "proto/base/file.h"
#include "proto/base/status_macros.h"
#include "proto/base/text.h"
#include "proto/print/phrases.h"
#include "proto/run/run.h"
#include "tools/cli/commands/commands.h"
#include "tools/cli/process/install.h"
#include "tools/cli/tensors/repro_script.h"
#include "tools/cli/tensors/safetensors.h"
#include "tools/cli/tensors/saved_tensors.h"
#include "tools/cli/tensors/tensor_values.h"

namespace nanhound {
namespace {

constexpr char kInputs[] = "inputs.safetensors";
constexpr char kOutputs[] = "outputs.safetensors";
constexpr char kScriptName[] = "repro.py";

// Tells the user of each tensor that it leaves out.
std::vector<SavedTensor> WithValues(const TraceReader& trace,
                                    std::vector<SavedTensor> tensors,
                                    absl::string_view role) {
  std::erase_if(tensors, [&](const SavedTensor& saved) {
    if (saved.tensor.blob() != 0 || StoredBytes(trace, saved.tensor).ok()) {
      return false;
    }
    std::cerr << "nanhound: the values of " << role << " "
              << Printable(saved.name) << " were not saved\n";
    return true;
  });
  return tensors;
}

}  // namespace

absl::StatusOr<int> ExportCommand(const ExportFlags& flags) {
  if (flags.tensorboard) {
    std::vector<std::string> arguments = {"-m", "nanhound._tensorboard",
                                          *flags.tensorboard};
    arguments.insert(arguments.end(), flags.paths.begin(), flags.paths.end());
    return Become(PythonLaunch(arguments));
  }
  NANHOUND_ASSIGN_OR_RETURN(const Run run, OpenRun(flags.paths));
  NANHOUND_ASSIGN_OR_RETURN(const RunFinding* found,
                            PickFinding(run, flags.finding));
  const pb::Finding& finding = found->finding;
  const pb::Op* op = OriginOp(finding);
  if (op == nullptr) {
    return absl::NotFoundError(
        absl::StrCat("finding ", flags.finding, " has no saved op to export"));
  }
  // A kernel of the program's own can be launched only by the program's code.
  const bool has_script =
      !flags.tensors_only &&
      (finding.has_compiled_graph() || !finding.outside_dispatcher());
  std::string script;
  if (has_script) {
    NANHOUND_ASSIGN_OR_RETURN(
        script,
        finding.has_compiled_graph()
            ? GraphScript(finding.slice(), *op, finding.compiled_graph())
            : ReproScript(finding.slice(), *op));
  }
  const std::filesystem::path folder = flags.folder;
  NANHOUND_RETURN_IF_ERROR(PrepareFolder(folder));
  for (const char* name : {kInputs, kOutputs, kScriptName}) {
    if (std::filesystem::exists(symlink_status(folder / name))) {
      return absl::AlreadyExistsError(
          absl::StrCat((folder / name).string(),
                       " exists; remove it, or name another folder with -o"));
    }
  }

  const TraceReader& trace = *found->trace;
  std::vector<SavedTensor> inputs = InputTensors(*op);
  // The last is only where the kernels put their result.
  if (finding.has_compiled_graph() && !inputs.empty()) inputs.pop_back();
  NANHOUND_RETURN_IF_ERROR(WriteSafetensors(
      trace, WithValues(trace, std::move(inputs), "input"), folder / kInputs));
  NANHOUND_RETURN_IF_ERROR(
      WriteSafetensors(trace, WithValues(trace, OutputTensors(*op), "output"),
                       folder / kOutputs));
  std::string message = absl::StrCat("wrote the tensors of ", op->site().op(),
                                     " to ", flags.folder);
  if (has_script) {
    NANHOUND_RETURN_IF_ERROR(WritePrivateFile(folder / kScriptName, script));
    absl::StrAppend(&message, "; reproduce it with: python ",
                    ShellWord((folder / kScriptName).string()));
  }
  std::cout << "nanhound: " << Printable(message) << "\n";
  return 0;
}

}  // namespace nanhound
