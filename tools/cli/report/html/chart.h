#ifndef NANHOUND_TOOLS_CLI_REPORT_HTML_CHART_H_
#define NANHOUND_TOOLS_CLI_REPORT_HTML_CHART_H_

#include <cstdint>
#include <map>
#include <string>

#include "absl/strings/string_view.h"

namespace nanhound {

// An SVG chart of finite values over steps or ops. Its scale is logarithmic if
// all values are positive. A `style` is a class of the page; text is escaped.
class Chart {
 public:
  using Points = std::map<int64_t, double>;

  // A value beyond `least` or `most` is drawn at the edge.
  Chart(absl::string_view title_text, int64_t first, int64_t last, double least,
        double most, double width = 470);

  void AddCurve(const Points& points, absl::string_view style);
  // With an `anchor`, it is a link to that id of the page.
  void AddDot(int64_t x, double value, absl::string_view style,
              absl::string_view tip_text = "", absl::string_view anchor = "");
  void AddLimit(double value, absl::string_view text);
  void AddMark(int64_t x, absl::string_view text, absl::string_view style);

  // `unit_text` names what the horizontal axis counts.
  std::string Svg(absl::string_view unit_text) const;

 private:
  double X(int64_t x) const;
  double Y(double value) const;

  const int64_t first_;
  const int64_t last_;
  const double right_;
  const bool logarithmic_;
  double low_;  // Powers of ten, if it is logarithmic.
  double high_;
  std::string svg_;
};

// A <text> element.
std::string SvgText(double x, double y, absl::string_view anchor,
                    absl::string_view text);

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_REPORT_HTML_CHART_H_
