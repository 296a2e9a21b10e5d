#include "tools/cli/report/instability_sections.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "proto/io/saved_replay.h"
#include "proto/print/comparison.h"
#include "proto/print/phrases.h"
#include "proto/slice.h"

namespace nanhound {
namespace {

using Movement = pb::Instability::Movement;

std::string Mover(const Movement& movement) {
  return absl::StrCat(MeasurePhrase(movement.measure()),
                      movement.module().empty() ? "" : " in ",
                      movement.module());
}

std::vector<std::string> MovementLines(const Movement& movement) {
  return WrapSentence(absl::StrCat(
      Mover(movement), movement.after() < movement.before() ? " fell" : " grew",
      " from ", Number(movement.before(), 3), " at step ",
      movement.step_before(), " to ", Number(movement.after(), 3), " at step ",
      movement.step_after(),
      movement.other_modules() == 0
          ? ""
          : absl::StrCat(", and later in ",
                         Count(movement.other_modules(), "other module"))));
}

std::vector<std::string> BatchLines(const pb::Finding& finding) {
  const pb::Instability& instability = finding.instability();
  const std::string batch = absl::StrCat("the batch of step ", finding.step());
  if (!instability.or_by_update()) {
    return WrapSentence(
        batch + ": its loss was high before any update could have made it so");
  }
  return WrapSentence(absl::StrCat(
      batch, ", or else the update before it: the loss jumped at once, and ",
      instability.last_step() > finding.step()
          ? "did not fall back with the next batches"
          : "no finite loss came after it"));
}

std::vector<std::string> LossLines(const RunFinding& found) {
  const pb::Instability& instability = found.finding.instability();
  std::string text =
      absl::StrCat("highest at step ", instability.loss().step_after(),
                   instability.recovered() ? ", and back on course by step "
                                           : ", and still high at step ",
                   instability.last_step());
  // The finding was saved early, and the run went on.
  const std::map<int64_t, double> losses =
      PointsOf(*found.trace, pb::Series::LOSS, instability.optimizer());
  const auto later = losses.upper_bound(instability.last_step());
  if (instability.recovered() || later == losses.end()) return {text};
  const auto peak = std::max_element(
      later, losses.end(),
      [](const auto& a, const auto& b) { return a.second < b.second; });
  if (peak->second > instability.loss().after()) {
    absl::StrAppend(&text, "; it went on to ", Number(peak->second, 3),
                    " at step ", peak->first);
  }
  absl::StrAppend(&text, "; last seen at ", Number(losses.rbegin()->second, 3),
                  " at step ", losses.rbegin()->first);
  return WrapSentence(text);
}

}  // namespace

absl::string_view MeasurePhrase(pb::Series::Measure measure) {
  switch (measure) {
    case pb::Series::LOSS:
      return "the loss";
    case pb::Series::GRADIENT_NORM:
      return "the gradient norm";
    case pb::Series::LEARNING_RATE:
      return "the learning rate";
    case pb::Series::ACTIVATION:
      return "activations";
    case pb::Series::GRADIENT:
      return "gradients";
    case pb::Series::UPDATE:
      return "the relative update";
    case pb::Series::ATTENTION_LOGIT:
      return "attention logits";
    case pb::Series::LOGIT_DRIFT:
      return "the drift of the output logits";
    case pb::Series::DENOMINATOR:
      return "the smallest normalising denominator";
    case pb::Series::MOMENT_RATIO:
      return "the squared gradient over Adam's second moment";
    default:
      return "a measure that this version does not know";
  }
}

std::string DeparturePhrase(const pb::Finding& finding) {
  const pb::Instability& instability = finding.instability();
  return absl::StrCat(
      "the loss",
      instability.optimizer() == 0
          ? ""
          : absl::StrCat(" of optimizer ", instability.optimizer()),
      " left its course at step ", finding.step(), ", from ",
      Number(instability.loss().before(), 3), " to ",
      Number(instability.loss().after(), 3));
}

std::string FirstMoverPhrase(const pb::Finding& finding) {
  const pb::Instability& instability = finding.instability();
  if (instability.or_by_update())
    return "that step's batch did it, or the update before";
  if (instability.by_batch() || instability.movements().empty())
    return "that step's batch did it";
  return Mover(instability.movements(0)) + " moved first";
}

std::vector<Section> ExplainMovements(const RunFinding& found) {
  const pb::Finding& finding = found.finding;
  const pb::Instability& instability = finding.instability();
  Section first{"first", {}};
  Section with{"with", {}};
  if (instability.by_batch()) first.lines = BatchLines(finding);
  for (const Movement& movement : instability.movements()) {
    std::vector<std::string>& lines =
        (first.lines.empty() ? first : with).lines;
    for (std::string& line : MovementLines(movement))
      lines.push_back(std::move(line));
  }
  const pb::Site& site = finding.site();
  if (!site.frame().file().empty() &&
      site.frame().file() != site.source().file() && !site.op().empty())
    first.lines.push_back(FrameLine(site.frame()));
  if (!site.source().file().empty())
    first.lines.push_back(FrameLine(site.source()));
  return {first, with, {"loss", LossLines(found)}};
}

std::vector<Section> ExplainPrecision(const RunFinding& found,
                                      const std::string& finding_words) {
  const pb::Finding& finding = found.finding;
  if (finding.slice().ops().empty()) {
    return {{"next",
             {absl::StrCat("nanhound compare --step ", finding.step(),
                           " -- COMMAND, to see if precision is to blame")}}};
  }
  if (!TouchesLowPrecision(finding.slice()))
    return {{"not", {"precision: no op of the step uses fp16, bf16 or fp8"}}};
  const std::string compare = "nanhound compare" + finding_words;
  const std::optional<pb::Comparison> comparison =
      ReadSavedComparison(ComparisonPath(found));
  if (!comparison)
    return {{"next", {compare + ", to see if precision is to blame"}}};
  const std::vector<std::string> verdict =
      WrapSentence("precision: " + VerdictSentence(*comparison));
  if (comparison->agrees() && comparison->too_sensitive()) {
    return {{"unclear",
             WrapSentence(absl::StrCat(
                 "precision: by step ", comparison->step(),
                 " the model is so sensitive to rounding that a comparison "
                 "with fp32 tells nothing"))},
            {"next",
             {absl::StrCat("nanhound compare --step ", finding.step(),
                           " -- COMMAND")}}};
  }
  if (comparison->agrees()) return {{"not", verdict}};
  return {{"also", verdict}, {"next", {compare}}};
}

}  // namespace nanhound
