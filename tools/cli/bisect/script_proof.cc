#include "tools/cli/bisect/script_proof.h"

#include <set>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "proto/base/status_macros.h"
#include "proto/names.h"
#include "proto/print/fix_script.h"
#include "proto/print/phrases.h"
#include "proto/run/blind_spots.h"

namespace nanhound {
namespace {

// Why the trial does not prove the script, if it does not.
std::optional<std::string> ScriptObjection(const TrialResult& trial,
                                           std::optional<double> fp32_loss,
                                           size_t warnings) {
  if (!trial.apply_errors.empty()) {
    return "apply() raised " + trial.apply_errors.front();
  }
  if (trial.incident() != nullptr || trial.run.findings.size() > warnings) {
    return BriefFinding(trial.run.findings.front().finding);
  }
  if (trial.exit.status != 0) return "the program " + Describe(trial.exit);
  if (const auto spots = BlindSpots(trial.run); !spots.empty()) {
    return "the trial was not fully checked: " + spots.front();
  }
  if (trial.last_loss && fp32_loss &&
      !IsCloseLoss(*trial.last_loss, *fp32_loss)) {
    return absl::StrCat("the last loss is ", Number(*trial.last_loss),
                        " against ", Number(*fp32_loss), " in fp32");
  }
  return std::nullopt;
}

// Adds `module` unless it is inside one that is there. Returns whether it did.
bool KeepModule(const std::string& module, pb::PlainFix& plain) {
  std::vector<std::string> modules;
  for (const std::string& kept : plain.fp32_modules()) {
    if (absl::StartsWith(module + ".", kept + ".")) return false;
    if (!absl::StartsWith(kept, module + ".")) modules.push_back(kept);
  }
  modules.push_back(module);
  plain.mutable_fp32_modules()->Assign(modules.begin(), modules.end());
  return true;
}

// Adds the modules that cure the trial's non-finite values, if there are any.
absl::StatusOr<bool> AddCures(TrialRunner& runner, const TrialResult& trial,
                              pb::PlainFix& plain) {
  bool added = false;
  pb::Fix cures;
  for (const RunFinding* found : FindingsToTreat(trial)) {
    if (!IsNumeric(found->finding.kind())) continue;
    NANHOUND_ASSIGN_OR_RETURN(const pb::Bisection slice,
                              runner.Bisect(trial, *found, cures));
    if (slice.fix().has_plain()) cures = slice.fix();
  }
  for (const std::string& module : cures.plain().fp32_modules()) {
    added |= KeepModule(module, plain);
  }
  plain.set_autocast(plain.autocast() || cures.plain().autocast());
  return added;
}

// Code around a module may refuse its float32 result. The module that holds
// that code is then kept in float32 as a whole.
bool KeepParents(pb::PlainFix& plain) {
  bool added = false;
  const auto modules = plain.fp32_modules();
  for (const std::string& module : modules) {
    const size_t dot = module.rfind('.');
    if (dot != std::string::npos)
      added |= KeepModule(module.substr(0, dot), plain);
  }
  return added;
}

}  // namespace

bool CanProveScript(const pb::PlainFix& plain) {
  return ChangesModel(plain) &&
         absl::c_none_of(plain.edits(),
                         [](const auto& edit) { return edit.needed(); });
}

absl::StatusOr<ScriptProof> ProveScript(TrialRunner& runner,
                                        const pb::PlainFix& plain,
                                        std::optional<double> fp32_loss,
                                        size_t warnings) {
  ScriptProof proof;
  if (!CanProveScript(plain)) {
    proof.reason =
        "the fix reaches outside the model's modules, and needs the "
        "edit that the advice gives";
    if (plain.edits().empty()) {
      proof.reason = "the file given with --from names no modules for it";
    }
    return proof;
  }
  pb::PlainFix tried = plain;
  for (int left = kMaxScriptTrials - 1; left >= 0; --left) {
    NANHOUND_ASSIGN_OR_RETURN(const TrialResult trial,
                              runner.Try({.how = "with fix.py alone",
                                          .most_left = left,
                                          .script = FixScript(tried)}));
    const std::optional<std::string> objection =
        ScriptObjection(trial, fp32_loss, warnings);
    if (trial.models.empty() && trial.total.coverage().ops() > 0) {
      proof.reason = "no one model of the program has all of its modules";
      break;
    }
    if (!objection && !trial.models.empty()) {
      const std::set<std::string> models(trial.models.begin(),
                                         trial.models.end());
      return ScriptProof{
          .proved = true,
          .reason = absl::StrCat(
              "with apply() called on the ", absl::StrJoin(models, " and the "),
              ", and no op promoted, the program runs clean"),
          .plain = tried,
          .last_loss = trial.last_loss};
    }
    if (proof.reason.empty()) {
      proof.reason = "with it, " + objection.value_or("no op was traced");
    }
    if (left == 0) break;
    NANHOUND_ASSIGN_OR_RETURN(const bool added, AddCures(runner, trial, tried));
    if (!added && !KeepParents(tried)) break;
  }
  return proof;
}

}  // namespace nanhound
