#include <algorithm>
#include <cmath>
#include <string>

#include "absl/strings/str_cat.h"
#include "proto/names.h"
#include "proto/print/phrases.h"
#include "tools/cli/report/html/chart.h"
#include "tools/cli/report/html/figures.h"
#include "tools/cli/report/html/markup.h"

namespace nanhound {
namespace {

// Smaller errors are fp32's own.
constexpr double kLeastErrorShown = 1e-6;
constexpr double kMostErrorShown = 1e3;

// It is hidden until a link leads to it.
std::string SourceBox(const std::string& id, const pb::Site& site) {
  std::string lines =
      Escape(absl::StrCat(OpInModule(site), ", ", Name(site.phase())));
  if (Place(site.frame()) != Place(site.source()))
    absl::StrAppend(&lines, "\n", Escape(FrameLine(site.frame())));
  if (!site.source().file().empty())
    absl::StrAppend(&lines, "\n", Escape(FrameLine(site.source())));
  return absl::StrCat(R"(<code class="source" id=")", id, R"(">)", lines,
                      "</code>");
}

}  // namespace

std::string ErrorChart(const pb::Comparison& comparison, int finding) {
  Chart::Points errors;
  Chart::Points noise;
  double least = kMostErrorShown;
  double most = kLeastErrorShown;
  for (const pb::Comparison::OpError& op : comparison.along()) {
    if (!std::isfinite(op.error()) || !std::isfinite(op.noise())) continue;
    errors[op.op()] = op.error();
    if (op.noise() > 0) noise[op.op()] = op.noise();
    for (const double value : {op.error(), op.noise()}) {
      if (value < kLeastErrorShown) continue;
      least = std::min(least, value);
      most = std::max(most, std::min(value, kMostErrorShown));
    }
  }
  if (errors.empty()) return "";
  Chart chart("Error by op", errors.begin()->first, errors.rbegin()->first,
              std::min(least, most), most, 760);
  chart.AddCurve(noise, "floor");
  std::string boxes;
  pb::Phase phase = pb::FORWARD;
  for (const pb::Comparison::OpError& op : comparison.along()) {
    if (!errors.contains(op.op())) continue;
    if (op.site().phase() > phase) {
      phase = op.site().phase();
      chart.AddMark(op.op(), Name(phase), "grid");
    }
    const std::string id = absl::StrCat("op-", finding, "-", op.op());
    const bool stands_out = op.error() > std::max(0.1, 3 * op.noise());
    chart.AddDot(op.op(), op.error(), stands_out ? "nan" : "calm",
                 absl::StrCat(OpAtLine(op.site()), ": ", Number(op.error(), 3)),
                 id);
    boxes += SourceBox(id, op.site());
  }
  return absl::StrCat(
      chart.Svg("op"), boxes,
      Tag("p",
          "A dot is the relative error of an op's result; click it for its "
          "line. The grey curve is the noise: the error of fp32 itself, once "
          "the weights are rounded.",
          "note"));
}

}  // namespace nanhound
