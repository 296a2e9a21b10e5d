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
#include "tools/cli/report/html/chart.h"
#include "tools/cli/report/html/figures.h"
#include "tools/cli/report/html/markup.h"
#include "tools/cli/report/value_sections.h"

namespace nanhound {

std::string HistoryChart(const RunFinding& found) {
  const pb::Finding& finding = found.finding;
  const Chart::Points samples = OriginHistory(found);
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
  Chart chart("Magnitude by step", first, last, least, most);
  if (show_limit) chart.AddLimit(limit, "limit " + Number(limit));
  chart.AddCurve(samples, "curve");
  std::string caption = "The largest finite magnitude that this site wrote";
  if (const std::string& sampling = found.trace->summary().sampling();
      !sampling.empty()) {
    absl::StrAppend(&caption, " (", sampling, ")");
  }
  if (show_truth) {
    chart.AddDot(finding.step(), truth, "nan");
    absl::StrAppend(&caption, ". The red dot is the value that did not fit");
  }
  if (!show_limit && limit > 0) {
    absl::StrAppend(&caption, ". The limit, ", Number(limit), ", is far above");
  }
  return chart.Svg("step") + Tag("p", caption + ".", "note");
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
