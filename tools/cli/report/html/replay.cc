#include <algorithm>
#include <cmath>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "nlohmann/json.hpp"
#include "proto/print/json.h"
#include "proto/print/phrases.h"
#include "tools/cli/report/html/figures.h"
#include "tools/cli/report/html/markup.h"

namespace nanhound {
namespace {

double CountAt(const Json& object, const std::string& key) {
  const Json& count = At(object, key);
  return count.is_number() ? count.get<double>() : 0;
}

std::string NumberAt(const Json& object, const std::string& key) {
  const Json& value = At(object, key);
  return value.is_number() ? absl::StrFormat("%.5g", value.get<double>())
                           : TextAt(object, key);
}

bool IsMarked(const Json& row) {
  return At(row, "origin") == true || At(row, "divergence") == true;
}

// From nothing at 1e-8 to full at 1.
std::string ErrorBar(const Json& run) {
  constexpr double kWidth = 48;
  const Json& error = At(run, "relative_error");
  if (!error.is_number()) return "";
  const double share = std::clamp(
      1 + std::log10(std::max(error.get<double>(), 1e-8)) / 8, 0.0, 1.0);
  return absl::StrFormat(
      R"(<svg class="bar" width="%g" height="8"><rect class="fine" width="%g" height="8"/>)"
      R"(<rect class="calm" width="%.1f" height="8"/></svg>)",
      kWidth, kWidth, share * kWidth);
}

std::string RunCells(const Json& run) {
  std::string faults;
  if (run.contains("error")) faults = Tag("span", TextAt(run, "error"), "nan");
  const auto add = [&](double count, const char* what, const char* style) {
    if (count <= 0) return;
    absl::StrAppend(&faults,
                    Tag("span", absl::StrFormat("%.0f %s", count, what), style),
                    " ");
  };
  add(CountAt(run, "nan"), "NaN", "nan");
  add(CountAt(run, "pos_inf") + CountAt(run, "neg_inf"), "Inf", "inf");
  add(CountAt(run, "flushed_to_zero"), "flushed to 0", "calm");
  return absl::StrCat(
      Tag("td", NumberAt(run, "max_abs"), "number"),
      Around("td", ErrorBar(run) + Escape(NumberAt(run, "relative_error"))),
      Around("td", faults));
}

std::string Row(const Json& row, const std::vector<std::string>& precisions) {
  const Json& source = At(row, "source");
  std::string where = TextAt(row, "module");
  if (where.empty() && !TextAt(source, "file").empty()) {
    where = absl::StrFormat(
        "%s:%.0f",
        std::filesystem::path(TextAt(source, "file")).filename().string(),
        CountAt(source, "line"));
  }
  std::string op = Escape(ShortOp(TextAt(row, "op")));
  for (const char* mark : {"origin", "divergence"}) {
    if (At(row, mark) == true) absl::StrAppend(&op, " ", Tag("b", mark, "inf"));
  }
  std::string cells = Around("td", op) + Tag("td", where, "fine");
  for (const std::string& precision : precisions) {
    cells += RunCells(At(At(row, "runs"), precision));
  }
  return Around("tr", cells, IsMarked(row) ? "marked" : "");
}

std::vector<std::string> Precisions(const Json& rows) {
  std::vector<std::string> present;
  for (const char* name : {"recorded", "fp16", "bf16", "fp32", "fp64"}) {
    if (std::any_of(rows.begin(), rows.end(), [&](const Json& row) {
          return At(row, "runs").contains(name);
        })) {
      present.emplace_back(name);
    }
  }
  return present;
}

// Of a long slice, the rows around the origin, the divergence and the end.
std::vector<bool> RowsToShow(const Json& rows) {
  constexpr size_t kAllUpTo = 40;
  constexpr size_t kReach = 8;
  std::vector<bool> shown(rows.size(), rows.size() <= kAllUpTo);
  for (size_t i = 0; i < rows.size(); ++i) {
    if (!IsMarked(rows[i]) && i + 1 < rows.size()) continue;
    std::fill(shown.begin() + (i - std::min(i, kReach)),
              shown.begin() + std::min(i + kReach + 1, rows.size()), true);
  }
  return shown;
}

}  // namespace

std::string ReplayTable(const RunFinding& found) {
  const std::string path = ReplayResultPath(found);
  if (std::error_code absent; !std::filesystem::exists(path, absent)) return "";
  const absl::StatusOr<Json> result = ReadJson(path);
  if (!result.ok()) return Tag("p", result.status().message(), "note");

  const Json& rows = ListAt(*result, "rows");
  const std::vector<std::string> precisions = Precisions(rows);
  std::string head = Tag("th", "Op") + Tag("th", "Where");
  for (const std::string& precision : precisions) {
    absl::StrAppend(&head, Tag("th", precision + ": largest", "number"),
                    Tag("th", "relative error"), Tag("th", ""));
  }
  std::string table = Around("tr", head);
  const std::vector<bool> shown = RowsToShow(rows);
  size_t hidden = 0;
  for (size_t i = 0; i < rows.size(); ++i) {
    if (!shown[i]) {
      ++hidden;
      continue;
    }
    if (hidden > 0) {
      table += Around("tr", Tag("td", "… " + Count(hidden, "op"), "fine"));
    }
    hidden = 0;
    table += Row(rows[i], precisions);
  }
  const std::string verdict = TextAt(*result, "verdict");
  return absl::StrCat(
      Around("table", table),
      Around("p", absl::StrCat(verdict.empty() ? "" : Tag("b", verdict + ": "),
                               Escape(TextAt(*result, "reason")))));
}

}  // namespace nanhound
