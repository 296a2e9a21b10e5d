#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/io/saved_replay.h"
#include "proto/print/phrases.h"
#include "proto/print/replay_text.h"
#include "tools/cli/report/html/figures.h"
#include "tools/cli/report/html/markup.h"

namespace nanhound {
namespace {

// On a logarithmic scale, from empty at 1e-8 to full at 1.
std::string ErrorBar(double error) {
  constexpr double kWidth = 48;
  if (!std::isfinite(error)) return "";
  const double share =
      std::clamp(1 + std::log10(std::max(error, 1e-8)) / 8, 0.0, 1.0);
  return absl::StrFormat(
      R"(<svg class="bar" width="%g" height="8"><rect class="fine" width="%g" height="8"/>)"
      R"(<rect class="calm" width="%.1f" height="8"/></svg>)",
      kWidth, kWidth, share * kWidth);
}

std::string RunCells(const pb::OpResult& result) {
  if (!result.has_census()) {
    return absl::StrCat(Tag("td", ""), Tag("td", ""),
                        Around("td", Tag("span", result.error(), "nan")));
  }
  std::string faults;
  const auto add = [&](uint64_t count, const char* what, const char* style) {
    if (count == 0) return;
    absl::StrAppend(&faults, Tag("span", absl::StrCat(count, " ", what), style),
                    " ");
  };
  const pb::Census& census = result.census();
  add(census.nan(), "NaN", "nan");
  add(census.pos_inf() + census.neg_inf(), "Inf", "inf");
  add(result.flushed_to_zero(), "flushed to 0", "calm");
  const double error = result.relative_error();
  return absl::StrCat(Tag("td", Number(census.max_abs(), 5), "number"),
                      Around("td", ErrorBar(error) + Number(error, 5)),
                      Around("td", faults));
}

std::string ReplayRow(const pb::Replay& replay, int index) {
  const pb::Replay::Row& row = replay.rows(index);
  const pb::Site& site = row.site();
  const std::vector<std::string> marks = MarksOfRow(replay, index);
  std::string op = Escape(ShortOp(site.op()));
  for (const std::string& mark : marks) {
    absl::StrAppend(&op, " ", Tag("b", mark, "inf"));
  }
  std::string cells =
      Around("td", op) +
      Tag("td", site.module().empty() ? SitePlace(site) : site.module(),
          "fine");
  for (const std::string& run : replay.runs()) {
    cells += RunCells(ResultOfRun(row, run));
  }
  return Around("tr", cells, marks.empty() ? "" : "marked");
}

}  // namespace

std::string ReplayTable(const RunFinding& found) {
  const absl::StatusOr<pb::Replay> replay =
      ReadSavedReplay(ReplayResultPath(found));
  if (absl::IsNotFound(replay.status())) return "";
  if (!replay.ok()) return Tag("p", replay.status().message(), "note");

  std::string head = Tag("th", "Op") + Tag("th", "Where");
  for (const std::string& run : replay->runs()) {
    absl::StrAppend(&head, Tag("th", run + ": largest", "number"),
                    Tag("th", "relative error"), Tag("th", ""));
  }
  std::string table = Around("tr", head);
  const std::vector<bool> shown = RowsToShow(*replay, /*reach=*/8);
  size_t hidden = 0;
  for (int index = 0; index < replay->rows_size(); ++index) {
    if (!shown[index]) {
      ++hidden;
      continue;
    }
    if (hidden > 0) {
      table += Around("tr", Tag("td", "… " + Count(hidden, "op"), "fine"));
    }
    hidden = 0;
    table += ReplayRow(*replay, index);
  }
  std::string html =
      Around("table", table) + Around("p", Tag("b", replay->verdict() + ": ") +
                                               Escape(replay->reason()));
  for (const pb::Remedy& remedy : replay->remedies()) {
    html += Tag("p", remedy.text());
  }
  return html;
}

}  // namespace nanhound
