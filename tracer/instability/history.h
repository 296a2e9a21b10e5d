// A run that leaves its course can be explained only by what it did before. So
// a few measures of each step, and more of sampled steps, are kept for the
// whole run, in bounded memory. Not thread-safe.
#ifndef NANHOUND_TRACER_INSTABILITY_HISTORY_H_
#define NANHOUND_TRACER_INSTABILITY_HISTORY_H_

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "absl/types/span.h"
#include "proto/trace.pb.h"
#include "tracer/site/op_context.h"

namespace nanhound {

using Measure = pb::Series::Measure;

struct Point {
  int64_t step = 0;
  double value = 0;
};

// The one whose value is at this share of the way up. There must be one.
Point Quantile(absl::Span<const Point> points, double share);
inline Point Median(absl::Span<const Point> points) {
  return Quantile(points, 0.5);
}
Point Highest(absl::Span<const Point> points);

// The fields are those of pb::Series.
struct SeriesKey {
  Measure measure = pb::Series::LOSS;
  uint32_t optimizer = 0;
  std::string module = {};

  bool operator<(const SeriesKey& other) const {
    return std::tie(measure, optimizer, module) <
           std::tie(other.measure, other.optimizer, other.module);
  }
};

struct Series {
  // Both ends count. It is valid until the next History::Add().
  absl::Span<const Point> Between(int64_t first, int64_t last) const;

  SeriesKey key;
  std::optional<OpContext> context;  // Of the latest point.
  std::vector<Point> points;         // By step.
};

class History {
 public:
  // The steps of a series must not go back. It leaves out a value that is not
  // finite, and any series beyond the first few thousand.
  void Add(const SeriesKey& key, Point point,
           const std::optional<OpContext>& context = std::nullopt);
  const Series* Find(const SeriesKey& key) const;  // Null if there is none.
  const std::deque<Series>& all() const { return series_; }
  std::vector<pb::Series> ToProto() const;

 private:
  std::deque<Series> series_;  // In the order of their first points.
  std::map<SeriesKey, Series*> by_key_;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_INSTABILITY_HISTORY_H_
