#include "replay/commands.h"

#include <memory>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"
#include "proto/base/status_macros.h"
#include "proto/base/text.h"
#include "proto/io/fix.h"
#include "proto/io/saved_replay.h"
#include "proto/names.h"
#include "proto/print/bisection.h"
#include "proto/print/comparison.h"
#include "proto/print/fix_advice.h"
#include "proto/print/fix_script.h"
#include "proto/print/phrases.h"
#include "proto/print/replay_json.h"
#include "proto/print/replay_text.h"
#include "proto/run/run.h"
#include "replay/answer.h"
#include "replay/bisect.h"
#include "replay/cause.h"
#include "replay/libraries.h"
#include "replay/replayer.h"

namespace nanhound::replay {
namespace {

using Action = absl::FunctionRef<absl::StatusOr<Outcome>(
    const RunFinding&, Replayer&, int number)>;

// Which finding a command takes if it is not told.
enum class Default { kFirst, kFirstStep };

absl::StatusOr<Outcome> OpenAndAct(const Flags& flags, Action action,
                                   Default choice, std::string* problems) {
  NANHOUND_ASSIGN_OR_RETURN(const Run run, OpenRun(flags.paths));
  for (const std::string& problem : run.problems) {
    absl::StrAppend(problems, "nanhound: ", Printable(problem), "\n");
  }
  const RunFinding* step =
      choice == Default::kFirstStep ? FirstSavedStep(run) : nullptr;
  const int number =
      flags.finding.value_or(step != nullptr ? FindingNumber(run, *step) : 0);
  NANHOUND_ASSIGN_OR_RETURN(const RunFinding* found, PickFinding(run, number));
  for (const std::string& library : flags.libraries) {
    NANHOUND_RETURN_IF_ERROR(LoadLibrary(library));
  }
  NANHOUND_ASSIGN_OR_RETURN(
      const std::unique_ptr<Replayer> replayer,
      Replayer::Create(found->finding, *found->trace, flags.device));
  return action(*found, *replayer, number);
}

Outcome WithFinding(const Flags& flags, Action action,
                    Default choice = Default::kFirst) {
  std::string problems;
  const absl::StatusOr<Outcome> result =
      OpenAndAct(flags, action, choice, &problems);
  Outcome outcome = result.ok()
                        ? *result
                        : ErrorOutcome(result.status().message(), flags.format);
  outcome.err.insert(0, problems);
  return outcome;
}

absl::StatusOr<Outcome> ReplayFinding(const Flags& flags,
                                      const RunFinding& found,
                                      Replayer& replayer) {
  if (HoldsStep(found.finding.kind())) {
    return absl::InvalidArgumentError(
        "this is a saved step, which `nanhound compare` takes");
  }
  NANHOUND_ASSIGN_OR_RETURN(const Diagnosis diagnosis,
                            Diagnose(replayer, flags.dtypes));
  pb::ReplayAnswer answer;
  const pb::Replay& replay = *answer.mutable_replay() =
      ReplayMessage(replayer.slice(), diagnosis);
  const std::string json = Dump(ReplayJson(replay));
  // The trace may lie in a folder that is not ours to write.
  SaveReplay(replay, json, ReplayResultPath(found)).IgnoreError();
  if (flags.format == Format::kMessage) {
    return Outcome{.out = answer.SerializeAsString()};
  }
  return Outcome{.out =
                     flags.format == Format::kJson ? json : ReplayText(replay)};
}

absl::StatusOr<pb::Bisection> BisectStep(Replayer& replayer) {
  NANHOUND_ASSIGN_OR_RETURN(const pb::Comparison comparison,
                            replayer.CompareStep(Depth::kSmallestFix));
  pb::Bisection bisection;
  bisection.set_verified(comparison.fix_agrees());
  if (!comparison.agrees()) bisection.set_fp32_cures(comparison.has_fix());
  bisection.set_reason(
      comparison.agrees()
          ? "The step agrees with fp32, so there is nothing to fix."
      : !comparison.has_fix() ? "A kernel is wrong in a way that fp32 does not "
                                "cure: see `nanhound compare`."
                              : FixSentence(comparison));
  *bisection.mutable_fix() = comparison.fix();
  for (const std::string& advice : PlainAdvice(comparison.fix().plain()))
    bisection.add_advice(advice);
  return bisection;
}

absl::StatusOr<Outcome> BisectFinding(const Flags& flags,
                                      const RunFinding& found,
                                      Replayer& replayer) {
  const bool is_step = HoldsStep(found.finding.kind());
  if (is_step && !flags.from.empty())
    return absl::InvalidArgumentError("--from does not apply to a saved step");
  pb::Fix from;
  if (!flags.from.empty()) {
    NANHOUND_ASSIGN_OR_RETURN(from, ReadFix(flags.from));
  }
  pb::ReplayAnswer answer;
  NANHOUND_ASSIGN_OR_RETURN(
      *answer.mutable_bisection(),
      is_step ? BisectStep(replayer) : Bisect(replayer, from, flags.margin));
  const pb::Bisection& bisection = answer.bisection();
  SavedFix saved;
  if (bisection.verified() && !flags.output.empty()) {
    saved.sites = flags.output;
    NANHOUND_RETURN_IF_ERROR(WriteFix(bisection.fix(), saved.sites));
    NANHOUND_ASSIGN_OR_RETURN(
        saved.script, WriteFixScript(bisection.fix().plain(), saved.sites));
  }
  return Outcome{.status = bisection.verified() ? 0 : kExitUnverified,
                 .out = flags.format == Format::kMessage
                            ? answer.SerializeAsString()
                        : flags.format == Format::kJson
                            ? Dump(BisectionJson(bisection, saved))
                            : BisectionText(bisection, saved)};
}

}  // namespace

Outcome ReplayCommand(const Flags& flags) {
  return WithFinding(flags,
                     [&](const RunFinding& found, Replayer& replayer, int) {
                       return ReplayFinding(flags, found, replayer);
                     });
}

Outcome BisectCommand(const Flags& flags) {
  return WithFinding(flags,
                     [&](const RunFinding& found, Replayer& replayer, int) {
                       return BisectFinding(flags, found, replayer);
                     });
}

Outcome CompareCommand(const Flags& flags) {
  return WithFinding(
      flags,
      [&](const RunFinding& found, Replayer& replayer,
          int number) -> absl::StatusOr<Outcome> {
        if (!HoldsStep(found.finding.kind())) {
          return absl::InvalidArgumentError(
              "this finding is no saved step: `nanhound replay` takes it, and "
              "`nanhound compare -- COMMAND` saves a step");
        }
        pb::ReplayAnswer answer;
        NANHOUND_ASSIGN_OR_RETURN(
            *answer.mutable_comparison(),
            replayer.CompareStep(flags.only_verdict ? Depth::kVerdict
                                                    : Depth::kSites));
        const pb::Comparison& comparison = answer.comparison();
        // The trace may lie in a folder that is not ours to write.
        SaveComparison(comparison, ComparisonPath(found)).IgnoreError();
        return Outcome{
            .status = comparison.agrees() ? 0 : kExitUnverified,
            .out = flags.format == Format::kMessage ? answer.SerializeAsString()
                   : flags.format == Format::kJson
                       ? Dump(ComparisonJson(comparison))
                       : ComparisonText(comparison,
                                        FindingWords(number, flags.paths))};
      },
      Default::kFirstStep);
}

Outcome ErrorOutcome(absl::string_view message, Format format) {
  pb::ReplayAnswer answer;
  answer.set_error(ValidUtf8(message));
  if (format == Format::kMessage) {
    return {.status = kExitError, .out = answer.SerializeAsString()};
  }
  return {.status = kExitError,
          .out = format == Format::kJson ? Dump(ReplayErrorJson(answer.error()))
                                         : "",
          .err = absl::StrCat("nanhound: ", Printable(message), "\n")};
}

}  // namespace nanhound::replay
