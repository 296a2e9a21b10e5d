// The figures that are drawn from a trace's pb::Series.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/names.h"
#include "proto/print/phrases.h"
#include "tools/cli/report/html/chart.h"
#include "tools/cli/report/html/figures.h"
#include "tools/cli/report/html/markup.h"
#include "tools/cli/report/instability_sections.h"

namespace nanhound {
namespace {

constexpr size_t kMostRowsOfMap = 40;
constexpr size_t kMostColumnsOfMap = 96;
constexpr size_t kLongestModuleName = 36;
constexpr double kRowHeight = 14;
constexpr double kMapLeft = 330;
constexpr double kMapRight = 990;
constexpr double kDecadesOfFullColour = 2;

struct MapRow {
  const pb::Series* series = nullptr;
  Chart::Points points;
  double usual = 0;
  double furthest = 0;  // The largest of Decades().

  // How far the value is from the usual, in the direction that does harm.
  double Decades(double value) const {
    const double decades = std::log10(value / usual);
    if (!std::isfinite(decades)) return 0;
    return series->measure() == pb::Series::DENOMINATOR ? -decades : decades;
  }
};

// The rows that moved most, by measure and in the order of the model.
std::vector<MapRow> RowsOfMap(const TraceReader& trace, int64_t calm_until) {
  std::vector<MapRow> rows;
  for (const pb::Series& series : trace.summary().series()) {
    if (!IsOfModule(series.measure())) continue;
    MapRow row{&series, PointsOf(series)};
    std::vector<double> calm;
    for (const auto& [step, value] : row.points) {
      if (step < calm_until || calm.empty()) calm.push_back(value);
    }
    if (calm.empty()) continue;
    absl::c_sort(calm);
    row.usual = calm[calm.size() / 2];
    for (const auto& [step, value] : row.points)
      row.furthest = std::max(row.furthest, row.Decades(value));
    rows.push_back(std::move(row));
  }
  if (rows.size() > kMostRowsOfMap) {
    // Each measure keeps a row, however many of another moved further.
    std::vector<MapRow*> ranked;
    ranked.reserve(rows.size());
    for (MapRow& row : rows) ranked.push_back(&row);
    absl::c_stable_sort(ranked, [](const MapRow* a, const MapRow* b) {
      return a->furthest > b->furthest;
    });
    std::set<int> measures;
    for (size_t i = 0; i < ranked.size(); ++i) {
      if (!measures.insert(ranked[i]->series->measure()).second &&
          i >= kMostRowsOfMap) {
        ranked[i]->series = nullptr;
      }
    }
    std::erase_if(rows, [](const MapRow& row) { return !row.series; });
  }
  absl::c_stable_sort(rows, [](const MapRow& a, const MapRow& b) {
    return a.series->measure() < b.series->measure();
  });
  return rows;
}

std::string RowLabel(const pb::Series& series) {
  std::string module = series.module().empty() ? "(model)" : series.module();
  // Cut at a dot, so as not to cut a character.
  while (module.size() > kLongestModuleName &&
         module.find('.') != std::string::npos)
    module.erase(0, module.find('.') + 1);
  return absl::StrCat(module, " · ", Name(series.measure()));
}

}  // namespace

std::string RunChart(const Run& run, const TraceReader& trace,
                     pb::Series::Measure measure, uint32_t optimizer) {
  const Chart::Points points = PointsOf(trace, measure, optimizer);
  if (points.size() < 2) return "";
  const auto [least, most] = absl::c_minmax_element(
      points, [](const auto& a, const auto& b) { return a.second < b.second; });
  const int64_t last = points.rbegin()->first;
  Chart chart(MeasurePhrase(measure), points.begin()->first, last,
              least->second, most->second,
              measure == pb::Series::LOSS ? 760 : 470);
  chart.AddCurve(points, "curve");
  for (const RunFinding& found : run.findings) {
    const pb::Finding& finding = found.finding;
    if (finding.has_instability() && finding.step() <= last &&
        finding.instability().optimizer() == optimizer) {
      chart.AddMark(finding.step(), absl::StrCat("step ", finding.step()),
                    "limit");
    }
  }
  return chart.Svg("step");
}

std::string ModuleMap(const TraceReader& trace, int64_t event_step) {
  const std::vector<MapRow> rows = RowsOfMap(trace, event_step);
  std::set<int64_t> sampled;
  for (const MapRow& row : rows) {
    for (const auto& [step, value] : row.points) sampled.insert(step);
  }
  if (sampled.size() < 2) return "";
  // Each column stands for the samples from its step up to the next column's.
  std::vector<int64_t> columns;
  size_t seen = 0;
  for (const int64_t step : sampled) {
    if (seen++ % (sampled.size() / kMostColumnsOfMap + 1) == 0)
      columns.push_back(step);
  }
  const double width = (kMapRight - kMapLeft) / columns.size();
  const auto left_of = [&](int64_t step) {
    return kMapLeft +
           width * (absl::c_upper_bound(columns, step) - columns.begin() - 1);
  };
  const double height = kRowHeight * rows.size();
  std::string svg = absl::StrFormat(
      R"(<svg role="img" aria-label="Modules by step" viewBox="0 0 1000 %g">)",
      height + 18);
  for (size_t i = 0; i < rows.size(); ++i) {
    const MapRow& row = rows[i];
    svg += SvgText(kMapLeft - 6, kRowHeight * i + 11, "end",
                   RowLabel(*row.series));
    for (const auto& [step, value] : row.points) {
      const double share = row.Decades(value) / kDecadesOfFullColour;
      absl::StrAppendFormat(
          &svg,
          R"(<rect class="%s" x="%.1f" y="%g" width="%.1f" height="%g" opacity="%.2f">%s</rect>)",
          share > 0.1 ? "nan" : "fine", left_of(step), kRowHeight * i,
          width - 1, kRowHeight - 1, share > 0.1 ? std::min(share, 1.0) : 1.0,
          Tag("title", absl::StrCat(Number(value, 3), " at step ", step)));
    }
  }
  for (size_t i = 0; i < columns.size(); i += columns.size() / 12 + 1) {
    svg += SvgText(left_of(columns[i]), height + 13, "start",
                   absl::StrCat(columns[i]));
  }
  return absl::StrCat(
      svg, "</svg>",
      Tag("p",
          "A column is a sampled step. Full red is a hundred times the row's "
          "usual value. Of a large model, the rows that moved most are shown.",
          "note"));
}

}  // namespace nanhound
