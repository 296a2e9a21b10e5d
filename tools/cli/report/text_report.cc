#include "tools/cli/report/text_report.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "proto/base/text.h"
#include "proto/names.h"
#include "proto/print/phrases.h"
#include "proto/run/run.h"
#include "tools/cli/report/headline.h"
#include "tools/cli/report/outcome.h"
#include "tools/cli/report/sections.h"
#include "tools/cli/report/tensor_part.h"
#include "tools/cli/tensors/saved_tensors.h"

namespace nanhound {
namespace {

using Lines = std::vector<std::string>;

// Further findings get a line each.
constexpr size_t kFindingsInFull = 3;

Lines StackLines(const google::protobuf::RepeatedPtrField<pb::Frame>& stack) {
  Lines lines;
  for (const pb::Frame& frame : stack) {
    lines.push_back(absl::StrCat(frame.file(), ":", frame.line(), " in ",
                                 frame.function()));
    if (!frame.text().empty()) lines.push_back("    " + frame.text());
  }
  return lines;
}

Lines TensorLines(const pb::Finding& finding) {
  std::vector<Lines> rows;
  for (const SavedTensor& saved : SavedTensors(finding)) {
    const pb::Census& census = saved.tensor.census();
    Lines facts;
    if (saved.tensor.has_census()) {
      facts.push_back("largest " + Number(census.max_abs()));
    }
    for (const auto& [count, name] :
         {std::pair(census.nan(), " NaN"), std::pair(census.pos_inf(), " +inf"),
          std::pair(census.neg_inf(), " -inf")}) {
      if (count > 0) facts.push_back(absl::StrCat(count, name));
    }
    if (saved.tensor.blob() == 0) facts.emplace_back("values not saved");
    const TensorPart part(saved.tensor);
    if (part.is_partial())
      facts.push_back(absl::StrCat("only ", part.Ranges(), " saved"));
    rows.push_back({saved.name, ShortOp(saved.op->site().op()),
                    saved.tensor.dtype(), Brackets(part.whole_sizes()),
                    absl::StrJoin(facts, ", ")});
  }
  return rows.empty() ? Lines{"none were saved"} : Columns(rows);
}

std::string EnvironmentText(const TraceReader& trace,
                            const pb::Finding* finding) {
  const pb::Environment known = KnownEnvironment(trace, finding);
  const pb::Header& header = trace.header();
  return SectionsText(
      {{"process",
        {absl::StrCat(header.program(), ", pid ", header.pid(), " on ",
                      header.host())}},
       {"gpu", WrapSentence(known.gpu())},
       {"versions", Wrap(SortedEntries(known.versions(), " "), ", ")},
       {"packages", Wrap(SortedEntries(known.packages(), " "), ", ")},
       {"settings", SortedEntries(known.settings(), " = ")},
       {"env", SortedEntries(known.variables(), "=")}});
}

std::string FindingText(const Run& run, const RunFinding& found,
                        const ReportScope& scope) {
  const pb::Finding& finding = found.finding;
  std::vector<Section> sections = Explain(run, found, scope.paths);
  if (scope.stack) {
    sections.push_back({"stack", StackLines(finding.stack())});
    sections.push_back({"made by", StackLines(finding.forward_stack())});
  }
  if (scope.tensors) sections.push_back({"tensors", TensorLines(finding)});
  const std::string number =
      run.findings.size() == 1
          ? ""
          : absl::StrCat("finding ", FindingNumber(run, found), ": ");
  return absl::StrCat(
      "nanhound: ", number, Printable(Headline(finding)), "\n\n",
      SectionsText(sections),
      scope.environment ? EnvironmentText(*found.trace, &finding) : "");
}

std::string FurtherFindingsText(const Run& run) {
  std::vector<Lines> rows;
  const std::vector<const RunFinding*> order = InReportOrder(run);
  for (size_t i = kFindingsInFull; i < order.size(); ++i) {
    const pb::Finding& finding = order[i]->finding;
    rows.push_back({absl::StrCat(FindingNumber(run, *order[i])),
                    absl::StrCat(Name(finding.severity())),
                    absl::StrCat(Name(finding.kind())),
                    absl::StrCat("step ", finding.step()),
                    OpAtPlace(finding.site())});
  }
  return absl::StrCat("nanhound: ", Count(rows.size(), "more finding"),
                      "; show --finding N gives one in full.\n\n",
                      SectionsText({{"findings", Columns(rows)}}));
}

}  // namespace

std::string SectionsText(const std::vector<Section>& sections) {
  std::string text;
  for (const Section& section : sections) {
    text += Labelled(section.label, section.lines);
  }
  return text;
}

std::string TextReport(const Run& run, const ReportScope& scope) {
  const std::string coverage = SectionsText(ExplainCoverage(run));
  const std::string blind = BlindPhrase(run);
  const std::string last_line =
      blind.empty() ? "" : absl::StrCat("nanhound: ", Printable(blind), "\n");
  if (run.findings.empty()) {
    std::string text =
        blind.empty()
            ? absl::StrCat("nanhound: ", QuietPhrase(run), "\n", coverage)
            : coverage;
    if (scope.environment && !run.traces.empty()) {
      text += EnvironmentText(*run.traces.front(), nullptr);
    }
    return text + last_line;
  }
  Lines blocks;
  if (scope.only != nullptr) {
    blocks.push_back(FindingText(run, *scope.only, scope));
  } else {
    for (const RunFinding* found : InReportOrder(run)) {
      if (blocks.size() == kFindingsInFull) {
        blocks.push_back(FurtherFindingsText(run));
        break;
      }
      blocks.push_back(FindingText(run, *found, scope));
    }
  }
  if (!coverage.empty()) blocks.push_back(coverage);
  if (!blind.empty()) blocks.push_back(last_line);
  return absl::StrJoin(blocks, "\n");
}

}  // namespace nanhound
