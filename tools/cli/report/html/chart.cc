#include "tools/cli/report/html/chart.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/print/phrases.h"
#include "tools/cli/report/html/markup.h"

namespace nanhound {
namespace {

// The plotting area.
constexpr double kLeft = 48;
constexpr double kRightMargin = 14;
constexpr double kTop = 16;
constexpr double kBottom = 170;
constexpr int kMostRules = 6;
constexpr size_t kMostDots = 60;

std::string SvgLine(double x1, double y1, double x2, double y2,
                    absl::string_view style) {
  return absl::StrFormat(
      R"(<line class="%s" x1="%.1f" x2="%.1f" y1="%.1f" y2="%.1f"/>)", style,
      x1, x2, y1, y2);
}

}  // namespace

std::string SvgText(double x, double y, absl::string_view anchor,
                    absl::string_view text) {
  return absl::StrFormat(
      R"(<text x="%.1f" y="%.1f" text-anchor="%s">%s</text>)", x, y, anchor,
      Escape(text));
}

Chart::Chart(absl::string_view title_text, int64_t first, int64_t last,
             double least, double most, double width)
    : first_(first),
      last_(last),
      right_(width - kRightMargin),
      logarithmic_(least > 0),
      low_(logarithmic_ ? std::floor(std::log10(least)) : least),
      high_(logarithmic_   ? std::floor(std::log10(most)) + 1
            : most > least ? most
                           : least + 1),
      svg_(absl::StrFormat(
          R"(<svg class="chart" role="img" aria-label="%s" viewBox="0 0 %g 192" style="max-width: %gpx">)",
          Escape(title_text), width, width * 1.36)) {
  const double stride = logarithmic_
                            ? std::floor((high_ - low_) / kMostRules) + 1
                            : (high_ - low_) / 4;
  for (int i = 0; i <= kMostRules && i * stride <= high_ - low_; ++i) {
    const double place = low_ + i * stride;
    const double value = logarithmic_ ? std::pow(10, place) : place;
    absl::StrAppend(&svg_, SvgLine(kLeft, Y(value), right_, Y(value), "grid"),
                    SvgText(kLeft - 6, Y(value) + 4, "end",
                            Number(value, logarithmic_ ? 6 : 3)));
  }
}

double Chart::X(int64_t x) const {
  const auto first = static_cast<double>(first_);
  return kLeft + (right_ - kLeft) * (static_cast<double>(x) - first) /
                     std::max(static_cast<double>(last_) - first, 1.0);
}

double Chart::Y(double value) const {
  const double place = !logarithmic_ ? value
                       : value > 0   ? std::log10(value)
                                     : low_;
  return kBottom - (kBottom - kTop) *
                       std::clamp((place - low_) / (high_ - low_), 0.0, 1.0);
}

void Chart::AddCurve(const Points& points, absl::string_view style) {
  absl::StrAppend(&svg_, R"(<polyline class=")", style, R"(" points=")");
  for (const auto& [x, value] : points)
    absl::StrAppendFormat(&svg_, "%.1f,%.1f ", X(x), Y(value));
  svg_ += R"("/>)";
  if (points.size() > kMostDots || style != "curve") return;
  for (const auto& [x, value] : points) AddDot(x, value, "calm");
}

void Chart::AddDot(int64_t x, double value, absl::string_view style,
                   absl::string_view tip_text, absl::string_view anchor) {
  const std::string dot = absl::StrFormat(
      R"(<circle class="%s" cx="%.1f" cy="%.1f" r="%.1f">%s</circle>)", style,
      X(x), Y(value), style == "calm" ? 2.2 : 3.5,
      tip_text.empty() ? "" : Tag("title", tip_text));
  svg_ += anchor.empty() ? dot
                         : absl::StrCat(R"(<a href="#)", Escape(anchor),
                                        R"(">)", dot, "</a>");
}

void Chart::AddLimit(double value, absl::string_view text) {
  absl::StrAppend(&svg_, SvgLine(kLeft, Y(value), right_, Y(value), "limit"),
                  SvgText(kLeft + 4, Y(value) + 13, "start", text));
}

void Chart::AddMark(int64_t x, absl::string_view text,
                    absl::string_view style) {
  const bool is_left = X(x) < (kLeft + 3 * right_) / 4;
  absl::StrAppend(&svg_, SvgLine(X(x), kTop - 10, X(x), kBottom, style),
                  SvgText(X(x) + (is_left ? 4 : -4), kTop - 4,
                          is_left ? "start" : "end", text));
}

std::string Chart::Svg(absl::string_view unit_text) const {
  return absl::StrCat(
      svg_,
      SvgText(kLeft, kBottom + 16, "start",
              absl::StrCat(unit_text, " ", first_)),
      SvgText(right_, kBottom + 16, "end", absl::StrCat(unit_text, " ", last_)),
      "</svg>");
}

}  // namespace nanhound
