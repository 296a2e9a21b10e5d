#include "replay/text_output.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "proto/base/text.h"
#include "replay/slice.h"

namespace nanhound::replay {
namespace {

constexpr size_t kLabelWidth = 11;
constexpr size_t kLineWidth = 100;
constexpr size_t kPlaceWidth = 28;
constexpr int kRowsAroundMark = 5;
constexpr int kUnabridgedRows = 30;

using Row = std::vector<std::string>;

// Cells are padded to their column's width. A row of one cell is left as it is.
std::string Table(const std::vector<Row>& rows, size_t indent) {
  std::vector<size_t> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; row.size() > 1 && i < row.size(); ++i) {
      widths[i] = std::max(widths[i], row[i].size());
    }
  }
  std::string text;
  for (const Row& row : rows) {
    std::string line(indent, ' ');
    for (size_t i = 0; i < row.size(); ++i) {
      if (widths[i] == 0 && row[i].empty()) continue;
      absl::StrAppendFormat(&line, "%-*s  ", widths[i], row[i]);
    }
    absl::StrAppend(&text, absl::StripTrailingAsciiWhitespace(line), "\n");
  }
  return text;
}

// `words`, wrapped, to the right of `label`.
std::string Entry(absl::string_view label, absl::string_view words) {
  std::string text;
  std::string line = absl::StrFormat("  %-*s", kLabelWidth - 3, label);
  for (const absl::string_view word :
       absl::StrSplit(words, ' ', absl::SkipEmpty())) {
    if (line.size() >= kLabelWidth &&
        line.size() + 1 + word.size() > kLineWidth) {
      absl::StrAppend(&text, line, "\n");
      line.assign(kLabelWidth - 1, ' ');
    }
    absl::StrAppend(&line, " ", word);
  }
  return absl::StrCat(text, line, "\n");
}

std::string Number(double value, int digits) {
  return std::isnan(value) ? "NaN" : absl::StrFormat("%.*g", digits, value);
}

std::string Numbers(const std::vector<ElementComparison::Number>& numbers) {
  return absl::StrJoin(numbers, ", ", [](std::string* out, const auto& number) {
    absl::StrAppend(out, Printable(number.name), " ", Number(number.value, 6));
  });
}

std::string Faults(const Stats& stats) {
  std::vector<std::string> parts;
  const auto add = [&](int64_t count, absl::string_view what) {
    if (count > 0) parts.push_back(absl::StrCat(count, " ", what));
  };
  add(stats.nan, "NaN");
  add(stats.pos_inf, "+inf");
  add(stats.neg_inf, "-inf");
  add(stats.flushed_to_zero, "flushed");
  return absl::StrJoin(parts, ", ");
}

// Its dtype, largest magnitude, error and faults.
Row RunCells(const RunResult& run, size_t op, bool is_reference) {
  if (op >= run.ops.size())
    return {"", "", "", op == run.ops.size() ? "raises" : ""};
  const Stats& stats = run.ops[op];
  const bool is_float = absl::StrContains(stats.dtype, "float") ||
                        absl::StrContains(stats.dtype, "complex");
  if (!is_float || (stats.max_abs == 0 && stats.non_finite() > 0)) {
    return {stats.dtype, "", "", Faults(stats)};
  }
  return {stats.dtype, Number(stats.max_abs, 5),
          is_reference ? "" : Number(stats.relative_error, 2), Faults(stats)};
}

// A library's line says less than the module that it is in.
std::string ShortPlace(const pb::Site& site) {
  const bool by_module = !site.frame().user() && !site.module().empty();
  std::string place =
      by_module ? Printable(site.module()) : Place(site.source());
  if (place.size() <= kPlaceWidth) return place;
  return "..." + ValidUtf8(place.substr(place.size() - kPlaceWidth + 3));
}

std::string OpInFull(const pb::Site& site) {
  return absl::StrCat(Printable(site.op()), " at ", FullPlace(site));
}

Row OpRow(const pb::Slice& slice, const Diagnosis& diagnosis, int op) {
  const pb::Site& site = slice.ops(op).site();
  std::string name = Printable(absl::StripPrefix(site.op(), "aten::"));
  if (site.phase() == pb::BACKWARD) name += " (backward)";
  Row row = {absl::StrCat(op), name, ShortPlace(site)};
  for (size_t run = 0; run < diagnosis.runs.size(); ++run) {
    const Row cells = RunCells(diagnosis.runs[run], op, run == kReferenceRun);
    row.push_back("|");
    // A what-if's dtype goes without saying.
    row.insert(row.end(), cells.begin() + (run == kRecordedRun ? 0 : 1),
               cells.end());
  }
  std::vector<std::string> marks;
  if (op == OriginIndex(slice)) marks.emplace_back("origin");
  if (op == diagnosis.divergence) marks.emplace_back("diverges");
  if (!marks.empty()) row.push_back("<- " + absl::StrJoin(marks, ", "));
  return row;
}

std::string OpTable(const pb::Slice& slice, const Diagnosis& diagnosis) {
  std::vector<Row> rows = {{"#", "op", "where"}};
  for (size_t run = 0; run < diagnosis.runs.size(); ++run) {
    const std::string& name = diagnosis.runs[run].name;
    rows[0].push_back("|");
    if (run == kRecordedRun) rows[0].push_back(name);
    rows[0].insert(rows[0].end(),
                   {run == kRecordedRun ? "largest" : name + " largest",
                    run == kReferenceRun ? "" : "error", ""});
  }
  const int ops = slice.ops_size();
  const int origin = OriginIndex(slice);
  int hidden = 0;
  for (int op = 0; op < ops; ++op) {
    if (ops > kUnabridgedRows && op < ops - 2 &&
        std::abs(op - origin) > kRowsAroundMark &&
        std::abs(op - diagnosis.divergence.value_or(origin)) >
            kRowsAroundMark) {
      ++hidden;
      continue;
    }
    if (hidden > 0) {
      rows.push_back({absl::StrCat("... ", hidden, " more, listed by --json")});
    }
    hidden = 0;
    rows.push_back(OpRow(slice, diagnosis, op));
  }
  return Table(rows, 2);
}

std::string OriginText(const pb::Slice& slice, const OriginCheck& check) {
  std::string text = Entry("origin", OpInFull(OriginOf(slice).site()));
  if (!check.skipped.empty()) {
    return text + Entry("", absl::StrCat(
                                "It was not run alone: ", check.skipped, "."));
  }
  if (check.compared.empty()) return text;
  text += Entry(
      "", absl::StrFormat("Run alone on its saved inputs, %s and fp32 diverge "
                          "in %d of %d elements%s",
                          check.compared == "recorded"
                              ? check.runs[kRecordedRun].ops[0].dtype
                              : check.compared,
                          check.diverging, check.elements,
                          check.examples.empty() ? "."
                          : check.diverging > 0  ? ":"
                                                 : ". Non-finite in both:"));
  std::vector<Row> rows;
  for (const ElementComparison& example : check.examples) {
    rows.push_back({absl::StrCat("[", absl::StrJoin(example.index, ", "), "]"),
                    Numbers(example.inputs), "->", Numbers(example.results),
                    std::isfinite(example.error)
                        ? "error " + Number(example.error, 3)
                        : ""});
  }
  return text + Table(rows, kLabelWidth);
}

}  // namespace

std::string DiagnosisText(const pb::Slice& slice, const Diagnosis& diagnosis) {
  std::string text = absl::StrFormat(
      "nanhound: replayed %d op%s on %s. The fault %s.\n\n", slice.ops_size(),
      slice.ops_size() == 1 ? "" : "s", diagnosis.device,
      diagnosis.reproduced() ? "reproduces" : "does not reproduce as recorded");
  absl::StrAppend(&text, OriginText(slice, diagnosis.origin), "\n",
                  OpTable(slice, diagnosis), "\n");
  if (diagnosis.device_differs) {
    text +=
        Entry("device",
              "The device differs from the recorded one, and so may rounding.");
  }
  for (const std::string& cut : slice.cuts())
    text += Entry("cut", Printable(cut));
  for (const std::string& note : diagnosis.notes) text += Entry("note", note);
  if (diagnosis.divergence) {
    text += Entry(
        "bf16", diagnosis.bf16_suffices == true ? "would do" : "would not do");
    text += Entry("next",
                  "`nanhound bisect` finds the fewest sites to run in fp32");
  }
  return text + Entry("verdict", absl::StrCat(VerdictName(diagnosis.verdict),
                                              ". ", diagnosis.reason));
}

std::string BisectionText(const Bisection& bisection,
                          const std::string& saved_to) {
  const int sites = bisection.fix.fp32_sites_size();
  std::string text =
      bisection.verified
          ? absl::StrFormat(
                "nanhound: running %d site%s in fp32 cures the slice.\n\n",
                sites, sites == 1 ? "" : "s")
          : "nanhound: no fp32 fix could be verified.\n\n";
  text += Entry("reason", bisection.reason);
  absl::string_view label = bisection.verified ? "sites" : "guess";
  for (const pb::Site& site : bisection.fix.fp32_sites()) {
    text += Entry(std::exchange(label, ""), OpInFull(site));
  }
  label = "advice";
  for (const std::string& sentence : bisection.advice) {
    text += Entry(std::exchange(label, ""), sentence);
  }
  if (!saved_to.empty()) {
    text += Entry("next", absl::StrCat("nanhound run --fix ",
                                       Printable(saved_to), " -- COMMAND"));
  } else if (bisection.verified) {
    text += Entry("next",
                  "`nanhound bisect -- COMMAND` proves a fix on the program");
  }
  return text;
}

}  // namespace nanhound::replay
