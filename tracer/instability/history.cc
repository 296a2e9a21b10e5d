#include "tracer/instability/history.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "proto/names.h"

namespace nanhound {
namespace {

constexpr size_t kMostSeries = 4096;
constexpr size_t kMostPointsOfRun = 768;
constexpr size_t kMostPointsOfModule = 64;

bool IsWorse(Measure measure, double value, double other) {
  return measure == pb::Series::DENOMINATOR ? value < other : value > other;
}

// The latest quarter stays as it is. Of the rest, the worst point of each
// stretch is kept, so that a spike stays in sight. The stretches are equally
// long.
void Thin(Series& series) {
  std::vector<Point>& points = series.points;
  const size_t old = points.size() * 3 / 4;
  const auto span = static_cast<uint64_t>(points[old].step - points[0].step);
  const auto stretch =
      static_cast<int64_t>(std::bit_ceil(span / (points.size() / 2) + 1));
  size_t last = 0;
  for (size_t i = 1; i < old; ++i) {
    if (points[i].step / stretch != points[last].step / stretch) {
      points[++last] = points[i];
    } else if (IsWorse(series.key.measure, points[i].value,
                       points[last].value)) {
      points[last] = points[i];
    }
  }
  points.erase(points.begin() + last + 1, points.begin() + old);
}

}  // namespace

Point Quantile(absl::Span<const Point> points, double share) {
  absl::InlinedVector<Point, 64> ranked(points.begin(), points.end());
  const auto nth =
      ranked.begin() + static_cast<int64_t>(share * (ranked.size() - 1));
  std::nth_element(
      ranked.begin(), nth, ranked.end(),
      [](const Point& a, const Point& b) { return a.value < b.value; });
  return *nth;
}

Point Highest(absl::Span<const Point> points) {
  return *std::max_element(
      points.begin(), points.end(),
      [](const Point& a, const Point& b) { return a.value < b.value; });
}

absl::Span<const Point> Series::Between(int64_t first, int64_t last) const {
  const auto begin = std::partition_point(
      points.begin(), points.end(),
      [&](const Point& point) { return point.step < first; });
  const auto end = std::partition_point(
      begin, points.end(),
      [&](const Point& point) { return point.step <= last; });
  return absl::MakeSpan(points).subspan(begin - points.begin(), end - begin);
}

void History::Add(const SeriesKey& key, Point point,
                  const std::optional<OpContext>& context) {
  if (!std::isfinite(point.value)) return;
  auto found = by_key_.find(key);
  if (found == by_key_.end()) {
    if (IsOfModule(key.measure) && series_.size() >= kMostSeries) return;
    series_.push_back({key});
    found = by_key_.emplace(key, &series_.back()).first;
  }
  Series& series = *found->second;
  std::vector<Point>& points = series.points;
  if (points.empty() || points.back().step != point.step) {
    if (points.size() >=
        (IsOfModule(key.measure) ? kMostPointsOfModule : kMostPointsOfRun)) {
      Thin(series);
    }
    points.push_back(point);
  } else if (key.measure == pb::Series::GRADIENT_NORM) {
    points.back().value = std::hypot(points.back().value, point.value);
  } else if (IsWorse(key.measure, point.value, points.back().value)) {
    points.back() = point;
  } else {
    return;
  }
  series.context = context;
}

const Series* History::Find(const SeriesKey& key) const {
  const auto found = by_key_.find(key);
  return found == by_key_.end() ? nullptr : found->second;
}

std::vector<pb::Series> History::ToProto() const {
  std::vector<pb::Series> all;
  for (const Series& series : series_) {
    pb::Series& out = all.emplace_back();
    out.set_measure(series.key.measure);
    out.set_optimizer(series.key.optimizer);
    out.set_module(series.key.module);
    int64_t step = 0;
    for (const Point& point : series.points) {
      out.add_step_gaps(point.step - std::exchange(step, point.step));
      out.add_values(point.value);
    }
  }
  return all;
}

}  // namespace nanhound
