#include "tools/cli/bisect/course.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "proto/print/phrases.h"

namespace nanhound {
namespace {

constexpr size_t kMinLosses = 20;
// A rise counts if it passes all three of these.
constexpr double kRiseOverLevel = 0.5;
constexpr double kRiseOverNoise = 5;
constexpr double kRiseOverDescent = 0.25;

// Growth counts if each of the last three spans multiplies by this much.
constexpr double kGrowthPerSpan = 2;

double MedianOf(std::vector<double> values) {
  const auto middle = values.begin() + values.size() / 2;
  absl::c_nth_element(values, middle);
  return *middle;
}

}  // namespace

std::optional<std::string> LeftCourse(std::vector<double> losses,
                                      int64_t steps) {
  const size_t recorded = losses.size();
  losses.erase(
      absl::c_find_if(losses, [](double x) { return !std::isfinite(x); }),
      losses.end());
  if (losses.size() < kMinLosses) return std::nullopt;
  // Medians over a window, so that one bad batch is no departure.
  const size_t window = std::clamp<size_t>(losses.size() / 10, 5, 25);
  std::vector<double> levels;
  for (auto first = losses.begin(); first + window <= losses.end(); ++first) {
    levels.push_back(MedianOf({first, first + window}));
  }
  const size_t best = absl::c_min_element(levels) - levels.begin();
  std::vector<double> jumps;
  for (size_t i = 1; i < best + window; ++i) {
    jumps.push_back(std::abs(losses[i] - losses[i - 1]));
  }
  const double allowed =
      std::max({kRiseOverLevel * std::abs(levels[best]),
                kRiseOverNoise * MedianOf(jumps),
                kRiseOverDescent * (levels.front() - levels[best])});
  if (levels.back() <= levels[best] + allowed) return std::nullopt;

  size_t start = levels.size() - 1;
  while (levels[start - 1] > levels[best] + allowed / 2) --start;
  return absl::StrCat("the loss left its course at about step ",
                      (start + window / 2) * steps / recorded, ", rising from ",
                      Number(levels[best], 3), " to ",
                      Number(levels.back(), 3));
}

std::optional<std::string> KeepsGrowing(const pb::History& history) {
  // The last sample is cut off by the overflow.
  const int last = std::min(history.steps_size(), history.max_abs_size()) - 2;
  for (int span = 2; 3 * span <= last; ++span) {
    const auto growth = [&](int spans_back) {
      const int end = last - spans_back * span;
      return history.max_abs(end) / history.max_abs(end - span);
    };
    const auto grows = [&](int spans_back) {
      return std::isfinite(growth(spans_back)) &&
             growth(spans_back) >= kGrowthPerSpan;
    };
    // A value that grows in proportion to time slows down in this measure.
    if (!grows(0) || !grows(1) || !grows(2) ||
        growth(0) < std::pow(growth(2), 0.75)) {
      continue;
    }
    const double per_step =
        std::log(growth(0)) /
        static_cast<double>(history.steps(last) - history.steps(last - span));
    const double steps_left =
        std::log(std::numeric_limits<float>::max() / history.max_abs(last)) /
        per_step;
    const int first = last - 3 * span;
    return absl::StrCat(
        OpAtPlace(history.site()), " grew from ",
        Number(history.max_abs(first), 3), " at step ", history.steps(first),
        " to ", Number(history.max_abs(last), 3), " at step ",
        history.steps(last),
        ", and at that rate passes the range of fp32 at about step ",
        Number(
            std::ceil(static_cast<double>(history.steps(last)) + steps_left)));
  }
  return std::nullopt;
}

}  // namespace nanhound
