#include "tools/cli/report/html/page.h"

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "proto/base/text.h"
#include "proto/io/saved_replay.h"
#include "proto/names.h"
#include "proto/print/comparison.h"
#include "proto/print/phrases.h"
#include "proto/run/run.h"
#include "tools/cli/report/headline.h"
#include "tools/cli/report/html/figures.h"
#include "tools/cli/report/html/markup.h"
#include "tools/cli/report/instability_sections.h"
#include "tools/cli/report/outcome.h"
#include "tools/cli/report/sections.h"
#include "tools/cli/report/value_sections.h"

namespace nanhound {
namespace {

// Further findings get no figures, each of which may read a whole tensor.
constexpr int kFindingsWithFigures = 20;

// An op's name at the start of a sentence stays as it is.
std::string Capitalised(std::string text) {
  if (!text.empty() &&
      !absl::StrContains(text.substr(0, text.find(' ')), ':')) {
    text[0] = absl::ascii_toupper(text[0]);
  }
  return text;
}

std::string Definitions(const std::vector<Section>& sections) {
  std::string html;
  for (const Section& section : sections) {
    if (section.lines.empty()) continue;
    const auto escape = [](std::string* out, const std::string& line) {
      out->append(Escape(line));
    };
    absl::StrAppend(&html, Tag("dt", section.label),
                    Around("dd", absl::StrJoin(section.lines, "\n", escape)));
  }
  return html.empty() ? "" : Around("dl", html);
}

absl::string_view ValueStyle(const std::string& value) {
  if (value == "NaN" || value == "error") return "nan";
  return absl::EndsWith(value, "inf") ? "inf" : "fine";
}

std::string PathTable(const pb::Finding& finding) {
  std::string rows;
  for (const PathStep& step : PathSteps(finding)) {
    std::string where = step.where;
    std::string line;
    if (step.site != nullptr) {
      where = step.site->module();
      line = FrameLine(step.site->frame().file().empty() ? step.site->source()
                                                         : step.site->frame());
    }
    rows += Around("tr",
                   absl::StrCat(Tag("td", step.value, ValueStyle(step.value)),
                                Tag("td", where), Tag("td", step.what),
                                Around("td", Tag("code", line), "fine")),
                   rows.empty() ? "marked" : "");
  }
  return rows.empty() ? "" : Around("table", rows);
}

std::string RunCards(const Run& run, const TraceReader& trace,
                     uint32_t optimizer, int64_t event_step) {
  const auto chart = [&](absl::string_view title, pb::Series::Measure measure) {
    return Card(title, RunChart(run, trace, measure, optimizer));
  };
  return absl::StrCat(
      chart("Loss", pb::Series::LOSS),
      Around("div",
             chart("Gradient norm", pb::Series::GRADIENT_NORM) +
                 chart("Learning rate", pb::Series::LEARNING_RATE),
             "pair"),
      Card("Modules by step", ModuleMap(trace, event_step)));
}

std::string StepArticle(const Run& run, const RunFinding& found,
                        const std::vector<std::string>& paths) {
  const pb::Finding& finding = found.finding;
  const int number = FindingNumber(run, found);
  std::string html =
      finding.has_instability()
          ? Tag("h1", "Warning: " + DeparturePhrase(finding)) +
                Tag("p", Capitalised(FirstMoverPhrase(finding)) + ".", "cause")
          : Tag("h1", Capitalised(Headline(finding)));
  html += Card(absl::StrCat("Finding ", number),
               Definitions(Explain(run, found, paths)));
  if (finding.has_instability()) {
    html += RunCards(run, *found.trace, finding.instability().optimizer(),
                     finding.step());
  }
  if (const auto comparison = ReadSavedComparison(ComparisonPath(found))) {
    std::string lines;
    for (const absl::string_view line : absl::StrSplit(
             ComparisonText(*comparison, FindingWords(number, paths)), '\n')) {
      absl::StrAppend(&lines, Escape(line), "\n");
    }
    absl::StrAppend(
        &html, Card("Against fp32", Around("code", lines, "text")),
        Card("The error along the step", ErrorChart(*comparison, number)));
  }
  return Around("article", html);
}

std::string FindingArticle(const Run& run, const RunFinding& found,
                           const std::vector<std::string>& paths) {
  const pb::Finding& finding = found.finding;
  if (HoldsStep(finding.kind())) return StepArticle(run, found, paths);
  std::vector<Section> sections = Explain(run, found, paths);
  std::erase_if(sections,
                [](const Section& section) { return section.label == "path"; });
  std::string html = absl::StrCat(
      Tag("h1", finding.severity() == pb::WARNING
                    ? "Warning: " + DamagePhrase(finding)
                    : Capitalised(DamagePhrase(finding))),
      Tag("p", absl::StrCat("Cause: ", CausePhrase(finding), "."), "cause"),
      Card(absl::StrCat("Finding ", FindingNumber(run, found)),
           Definitions(sections)),
      Card("From the origin to the damage", PathTable(finding)));
  if (FindingNumber(run, found) < kFindingsWithFigures) {
    absl::StrAppend(&html,
                    Around("div",
                           Card("Bad elements", BadElementMap(found)) +
                               Card("The origin by step", HistoryChart(found)),
                           "pair"),
                    Card("Replay, op by op", ReplayTable(found)));
  }
  return Around("article", html);
}

std::string QuietArticle(const Run& run) {
  std::string headroom = HeadroomTable(run);
  if (headroom.empty()) {
    headroom = Tag("p", "No magnitudes were sampled; see run --history-every.",
                   "note");
  }
  const auto trained = absl::c_find_if(run.traces, [](const auto& trace) {
    return !trace->summary().series().empty();
  });
  return Around(
      "article",
      Tag("h1", Capitalised(QuietPhrase(run))) +
          (trained == run.traces.end()
               ? ""
               : RunCards(run, **trained, 0, (*trained)->summary().steps())) +
          Card("The sites with the least fp16 headroom", headroom));
}

std::string Masthead(const Run& run) {
  std::vector<std::string> facts;
  if (!run.traces.empty()) {
    const TraceReader& trace = *run.traces.front();
    const pb::Environment known = KnownEnvironment(trace, nullptr);
    facts = {std::string(BaseName(trace.header().program())), known.gpu()};
    if (known.versions().contains("torch")) {
      facts.push_back("torch " + known.versions().at("torch"));
    }
  }
  facts.push_back(Count(TotalSummary(run).coverage().ops(), "op") + " traced");
  std::erase(facts, "");
  return Around("header",
                Tag("b", "nanhound") + Escape(absl::StrJoin(facts, " · ")));
}

}  // namespace

std::string HtmlReport(const Run& run, const std::vector<std::string>& paths) {
  std::string html = Masthead(run);
  std::string title;
  if (const std::string blind = BlindPhrase(run); !blind.empty()) {
    title = "not fully checked";
    html += Card("Incomplete", Tag("p", Capitalised(blind), "nan"));
  } else if (run.findings.empty()) {
    title = QuietPhrase(run);
    html += QuietArticle(run);
  }
  const std::vector<const RunFinding*> findings = InReportOrder(run);
  if (!findings.empty()) {
    const pb::Finding& first = findings[0]->finding;
    title = first.kind() == pb::KIND_SAVED_STEP ? Headline(first)
                                                : DamagePhrase(first);
  }
  for (const RunFinding* found : findings) {
    html += FindingArticle(run, *found, paths);
  }
  html += Card("Coverage", Definitions(ExplainCoverage(run)));
  return Page("nanhound: " + title, html);
}

}  // namespace nanhound
