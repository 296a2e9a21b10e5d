#include <filesystem>
#include <iostream>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"
#include "proto/base/private_file.h"
#include "proto/base/status_macros.h"
#include "proto/io/fix.h"
#include "proto/print/json.h"
#include "proto/print/phrases.h"
#include "tools/cli/bisect/program_bisection.h"
#include "tools/cli/commands/commands.h"
#include "tools/cli/process/install.h"
#include "tools/cli/report/text_report.h"

namespace nanhound {
namespace {

Json LossJson(std::optional<double> loss) {
  return loss ? NumberJson(*loss) : Json();
}

std::string OutcomeJson(const FixOutcome& outcome) {
  Json json = Json::object();
  json["schema"] = 1;
  json["verified"] = outcome.verified;
  json["scope"] = "program";
  json["reason"] = outcome.reason;
  json["fp32_sites"] = At(MessageJson(outcome.fix), "fp32_sites");
  json["fp32_cures"] = outcome.fp32_cures ? Json(*outcome.fp32_cures) : Json();
  json["advice"] = outcome.advice;
  json["warnings"] = outcome.warnings;
  json["runs"] = outcome.runs;
  json["last_loss"] = LossJson(outcome.last_loss);
  json["fp32_last_loss"] = LossJson(outcome.fp32_last_loss);
  return Dump(json);
}

std::string OutcomeText(const FixOutcome& outcome, const BisectFlags& flags) {
  std::vector<std::string> sites;
  for (const pb::Site& site : outcome.fix.fp32_sites()) {
    sites.push_back(OpAtPlace(site));
  }
  std::vector<Section> sections = {
      {"reason", WrapSentence(outcome.reason)},
      {outcome.verified ? "fp32" : "tried", sites},
      {"warnings", WrapSentences(outcome.warnings)},
      {"advice", WrapSentences(outcome.advice)}};
  if (outcome.verified) {
    std::string next = "nanhound run --fix " + ShellWord(flags.output) + " --";
    for (const std::string& word : flags.command) {
      absl::StrAppend(&next, " ", ShellWord(word));
    }
    sections.push_back({"next", {next}});
  }
  return absl::StrCat(
      "nanhound: ",
      outcome.verified
          ? absl::StrCat("a fix of ", Count(sites.size(), "site"), " is")
          : "no fix is",
      " verified on the program, after ", Count(outcome.runs, "run"), ".\n\n",
      SectionsText(sections));
}

absl::Status CheckWritable(const std::filesystem::path& file) {
  if (!file.has_filename() || std::filesystem::is_directory(file)) {
    return absl::InvalidArgumentError(
        absl::StrCat("-o needs a file's name, not '", file.string(), "'"));
  }
  return PrepareFolder(std::filesystem::absolute(file).parent_path());
}

}  // namespace

absl::StatusOr<int> BisectProgramCommand(const BisectFlags& flags) {
  NANHOUND_RETURN_IF_ERROR(CheckTorchVersion());
  NANHOUND_RETURN_IF_ERROR(CheckWritable(flags.output));
  NANHOUND_ASSIGN_OR_RETURN(const FixOutcome outcome, SearchForFix(flags));
  if (outcome.interrupt != 0) {
    if (flags.json) std::cout << ErrorJson("interrupted");
    DieBy(outcome.interrupt);
  }
  if (outcome.verified) {
    NANHOUND_RETURN_IF_ERROR(WriteFix(outcome.fix, flags.output));
  }
  std::cout << (flags.json ? OutcomeJson(outcome)
                           : OutcomeText(outcome, flags));
  return outcome.verified ? 0 : 1;
}

}  // namespace nanhound
