#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/dtype.h"
#include "proto/io/fix.h"
#include "proto/names.h"
#include "proto/print/phrases.h"
#include "tools/cli/report/html/figures.h"
#include "tools/cli/report/html/markup.h"
#include "tools/cli/report/value_sections.h"

namespace nanhound {
namespace {

using Samples = std::map<int64_t, double>;

// The chart's plotting area.
constexpr double kLeft = 48;
constexpr double kRight = 456;
constexpr double kTop = 16;
constexpr double kBottom = 170;

struct Axes {
  double X(double step) const {
    return kLeft + (kRight - kLeft) * (step - first_step) /
                       std::max(last_step - first_step, 1.0);
  }
  double Y(double decade) const {
    return kBottom - (kBottom - kTop) * (decade - low) / (high - low);
  }

  double first_step = 0;
  double last_step = 0;
  int low = 0;  // Powers of ten.
  int high = 1;
};

std::string Label(double x, double y, absl::string_view anchor,
                  absl::string_view text) {
  return absl::StrFormat(
      R"(<text x="%.1f" y="%.1f" text-anchor="%s">%s</text>)", x, y, anchor,
      Escape(text));
}

std::string Rule(double y, absl::string_view style) {
  return absl::StrFormat(
      R"(<line class="%s" x1="%.1f" x2="%.1f" y1="%.1f" y2="%.1f"/>)", style,
      kLeft, kRight, y, y);
}

std::string Dot(double x, double y, double radius, absl::string_view style) {
  return absl::StrFormat(R"(<circle class="%s" cx="%.1f" cy="%.1f" r="%.1f"/>)",
                         style, x, y, radius);
}

std::string Curve(const Samples& samples, const Axes& axes) {
  constexpr size_t kMaxDots = 60;
  std::string points;
  std::string dots;
  for (const auto& [step, value] : samples) {
    const double x = axes.X(step);
    const double y = axes.Y(std::log10(value));
    absl::StrAppendFormat(&points, "%.1f,%.1f ", x, y);
    if (samples.size() <= kMaxDots) dots += Dot(x, y, 2.2, "calm");
  }
  return absl::StrCat(R"(<polyline class="curve" points=")", points, "\"/>",
                      dots);
}

}  // namespace

std::string HistoryChart(const RunFinding& found) {
  const pb::Finding& finding = found.finding;
  const Samples samples = OriginHistory(found);
  if (samples.empty()) return "";
  const Dtype* dtype = FindDtype(finding.dtype());
  const double limit = finding.kind() == pb::KIND_FP16_RANGE ? kFloat16Largest
                       : dtype == nullptr                    ? 0
                                                             : dtype->largest;
  const double truth = std::abs(finding.element().true_value());
  const bool show_truth =
      finding.kind() == pb::KIND_OVERFLOW && std::isfinite(truth) && truth > 0;

  double least = samples.begin()->second;
  double most = show_truth ? truth : least;
  for (const auto& [step, value] : samples) {
    least = std::min(least, value);
    most = std::max(most, value);
  }
  // fp32's limit would flatten every curve that is nowhere near it.
  const bool show_limit = limit > 0 && limit / 1e8 < most;
  if (show_limit) most = std::max(most, limit);
  const int64_t first = std::min(samples.begin()->first, finding.step());
  const int64_t last = std::max(samples.rbegin()->first, finding.step());
  const Axes axes = {static_cast<double>(first), static_cast<double>(last),
                     static_cast<int>(std::floor(std::log10(least))),
                     static_cast<int>(std::floor(std::log10(most))) + 1};

  std::string svg =
      R"(<svg class="chart" role="img" aria-label="Magnitude by step" viewBox="0 0 470 192">)";
  const int stride = (axes.high - axes.low) / 6 + 1;
  for (int decade = axes.low; decade <= axes.high; decade += stride) {
    absl::StrAppend(&svg, Rule(axes.Y(decade), "grid"),
                    Label(kLeft - 6, axes.Y(decade) + 4, "end",
                          Number(std::pow(10, decade))));
  }
  if (show_limit) {
    const double y = axes.Y(std::log10(limit));
    absl::StrAppend(
        &svg, Rule(y, "limit"),
        Label(kLeft + 4, y + 13, "start", "limit " + Number(limit)));
  }
  absl::StrAppend(
      &svg, Curve(samples, axes),
      Label(kLeft, kBottom + 16, "start", absl::StrCat("step ", first)),
      Label(kRight, kBottom + 16, "end", absl::StrCat("step ", last)));
  std::string caption = "The largest finite magnitude that this site wrote";
  if (const std::string& sampling = found.trace->summary().sampling();
      !sampling.empty()) {
    absl::StrAppend(&caption, " (", sampling, ")");
  }
  if (show_truth) {
    svg += Dot(axes.X(finding.step()), axes.Y(std::log10(truth)), 4, "nan");
    absl::StrAppend(&caption, ". The red dot is the value that did not fit");
  }
  if (!show_limit && limit > 0) {
    absl::StrAppend(&caption, ". The limit, ", Number(limit), ", is far above");
  }
  return absl::StrCat(svg, "</svg>", Tag("p", caption + ".", "note"));
}

std::string HeadroomTable(const Run& run) {
  constexpr size_t kMaxSites = 15;
  struct Peak {
    double value = 0;
    int64_t step = 0;
    const pb::History* history = nullptr;
  };
  // Every rank has a history of the same site, which must be listed only once.
  std::map<std::string, Peak> by_site;
  for (const auto& trace : run.traces) {
    for (const pb::History& history : trace->summary().history()) {
      Peak& peak = by_site[absl::StrCat(
          FixKey(history.site()), history.site().op(), history.site().phase())];
      for (int i = 0;
           i < std::min(history.steps_size(), history.max_abs_size()); ++i) {
        const double value = history.max_abs(i);
        if (std::isfinite(value) && value > peak.value) {
          peak = {value, history.steps(i), &history};
        }
      }
    }
  }
  std::vector<Peak> peaks;
  for (const auto& [key, peak] : by_site) {
    if (peak.history != nullptr) peaks.push_back(peak);
  }
  if (peaks.empty()) return "";
  std::stable_sort(
      peaks.begin(), peaks.end(),
      [](const Peak& a, const Peak& b) { return a.value > b.value; });
  peaks.resize(std::min(peaks.size(), kMaxSites));

  std::string rows = Around(
      "tr", absl::StrCat(Tag("th", "Site"), Tag("th", "Phase"),
                         Tag("th", "Dtype"), Tag("th", "Largest", "number"),
                         Tag("th", "At step", "number"),
                         Tag("th", "Headroom", "number")));
  for (const Peak& peak : peaks) {
    const double headroom = kFloat16Largest / peak.value;
    const pb::Site& site = peak.history->site();
    const std::string room =
        headroom < 1 ? "does not fit"
                     : absl::StrFormat("%.*f ×", headroom < 10, headroom);
    rows += Around(
        "tr",
        absl::StrCat(Tag("td", OpAtPlace(site)), Tag("td", Name(site.phase())),
                     Tag("td", peak.history->dtype()),
                     Tag("td", Number(peak.value), "number"),
                     Tag("td", absl::StrCat(peak.step), "number"),
                     Tag("td", room, headroom < 4 ? "number inf" : "number")));
  }
  return Around("table", rows) +
         Tag("p", "Headroom is 65504 over the largest magnitude sampled.",
             "note");
}

}  // namespace nanhound
