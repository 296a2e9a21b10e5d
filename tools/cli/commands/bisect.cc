#include <filesystem>
#include <iostream>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"
#include "proto/base/file.h"
#include "proto/base/status_macros.h"
#include "proto/io/fix.h"
#include "proto/print/bisection.h"
#include "proto/print/fix_advice.h"
#include "proto/print/fix_script.h"
#include "proto/print/json.h"
#include "proto/print/phrases.h"
#include "proto/print/replay_json.h"
#include "tools/cli/bisect/program_bisection.h"
#include "tools/cli/commands/commands.h"
#include "tools/cli/process/install.h"
#include "tools/cli/report/text_report.h"

namespace nanhound {
namespace {

Json LossJson(std::optional<double> loss) {
  return loss ? NumberJson(*loss) : Json();
}

std::vector<std::string> OutcomeAdvice(const FixOutcome& outcome) {
  std::vector<std::string> advice = PlainAdvice(outcome.fix.plain());
  advice.insert(advice.end(), outcome.advice.begin(), outcome.advice.end());
  for (const pb::Remedy& remedy : outcome.remedies)
    advice.push_back(remedy.text());
  return advice;
}

// `script` is where fix.py was written, if it was.
std::string OutcomeJson(const FixOutcome& outcome, const std::string& script) {
  Json json = Json::object();
  json["schema"] = 1;
  json["verified"] = outcome.verified;
  json["scope"] = "program";
  json["reason"] = outcome.reason;
  json["fp32_sites"] = At(MessageJson(outcome.fix), "fp32_sites");
  json["fp32_cures"] = outcome.fp32_cures ? Json(*outcome.fp32_cures) : Json();
  json["advice"] = OutcomeAdvice(outcome);
  json["warnings"] = outcome.warnings;
  json["runs"] = outcome.runs;
  json["last_loss"] = LossJson(outcome.last_loss);
  json["fp32_last_loss"] = LossJson(outcome.fp32_last_loss);
  json["groups"] = SiteGroups(outcome.fix);
  json["steps"] = outcome.steps;
  json["files"] = outcome.files;
  json["script"] = ScriptJson(script, outcome.fix.plain(),
                              outcome.script.proved, outcome.script.reason);
  json["script_last_loss"] = LossJson(outcome.script.last_loss);
  json["remedies"] = RemediesJson(outcome.remedies);
  return Dump(json);
}

std::vector<std::string> NextSteps(const FixOutcome& outcome,
                                   const BisectFlags& flags,
                                   const std::string& script) {
  std::string run = "nanhound run --fix " + ShellWord(flags.output) + " --";
  for (const std::string& word : flags.command) {
    absl::StrAppend(&run, " ", ShellWord(word));
  }
  if (!outcome.script.proved) return {run};
  const std::string name = std::filesystem::path(script).stem();
  const std::string edit = absl::StrCat("in the program: import ", name, "; ",
                                        name, ".apply(model)");
  if (outcome.prefer_script) return {edit};
  return {edit, "or, with no edit: " + run};
}

std::string OutcomeText(const FixOutcome& outcome, const BisectFlags& flags,
                        const std::string& script) {
  const std::vector<std::string> groups = SiteGroups(outcome.fix);
  std::vector<Section> sections = {
      {"reason", WrapSentence(outcome.reason)},
      {outcome.verified ? "fp32" : "tried", groups},
      {"warnings", WrapSentences(outcome.warnings)},
      {"advice", WrapSentences(OutcomeAdvice(outcome))}};
  if (!script.empty()) {
    sections.push_back(
        {"script", WrapSentence(absl::StrCat(
                       script, outcome.script.proved ? " is" : " is not",
                       " proved: ", outcome.script.reason))});
  }
  if (outcome.cut_short) {
    sections.push_back(
        {"steps", WrapSentence(absl::StrCat(
                      "Trials ended ", Count(outcome.steps, "step"),
                      " after the program started or resumed. --max-steps "
                      "makes them longer."))});
  }
  sections.push_back({"files", WrapSentence(outcome.files)});
  if (outcome.verified) {
    sections.push_back({"next", NextSteps(outcome, flags, script)});
  }
  return absl::StrCat(
      "nanhound: ",
      outcome.verified
          ? absl::StrCat("a fix of ", Count(groups.size(), "place"), " is")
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
  NANHOUND_RETURN_IF_ERROR(FindTorchBuild().status());
  NANHOUND_RETURN_IF_ERROR(CheckWritable(flags.output));
  NANHOUND_ASSIGN_OR_RETURN(const FixOutcome outcome, SearchForFix(flags));
  if (outcome.interrupt != 0) {
    if (flags.json) std::cout << ErrorJson("interrupted");
    DieBy(outcome.interrupt);
  }
  std::string script;
  if (outcome.verified) {
    NANHOUND_RETURN_IF_ERROR(WriteFix(outcome.fix, flags.output));
    NANHOUND_ASSIGN_OR_RETURN(
        script, WriteFixScript(outcome.fix.plain(), flags.output));
  }
  std::cout << (flags.json ? OutcomeJson(outcome, script)
                           : OutcomeText(outcome, flags, script));
  return outcome.verified ? 0 : 1;
}

}  // namespace nanhound
