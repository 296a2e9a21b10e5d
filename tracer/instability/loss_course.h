// Losses differ so much in their noise that no fixed ratio tells a spike from a
// hard batch. This follows one loss, measures each change against that loss's
// own noise and progress, and describes the changes that stand out. Whether one
// is an instability is for explanation.h to say. Not thread-safe.
#ifndef NANHOUND_TRACER_INSTABILITY_LOSS_COURSE_H_
#define NANHOUND_TRACER_INSTABILITY_LOSS_COURSE_H_

#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "absl/types/span.h"
#include "tracer/instability/history.h"

namespace nanhound {

struct Departure {
  enum class Shape {
    kSpike,  // It jumped, and dropped again as suddenly.
    kShift,  // It jumped and stayed, as when the task changes.
    kRise,   // It took several steps to climb.
  };

  Shape shape = Shape::kRise;
  bool sudden = false;  // Its first step alone stands out.
  int64_t step = 0;     // Its first.
  int64_t last_step = 0;
  int64_t steady_from = 0;  // Earlier steps are no guide to what is usual.
  double usual = 0;         // The level before it.
  Point peak;
  // How many times the usual level it reached. A loss that can be negative is
  // measured from well below its range, not from 0.
  double growth = 1;
  // The rise over the way down from the level at the start, so 1 if all that
  // was learnt is lost. Empty if the loss never fell, or has no such meaning.
  std::optional<double> undone;
  double over_highest = 0;  // The rise over that of the highest loss before.
  // The usual level is near 0, or the loss can be negative. One hard sample is
  // then enough for any growth.
  bool near_zero = false;
  bool noisy = false;  // As much as the loss of a few samples is.
  // In one of its first steps it fell at least half of the way back.
  bool fell_back = false;
  bool lasting = false;      // Most of its steps were high.
  bool recovered = false;    // By `last_step`.
  bool comes_again = false;  // Unless it is reported now.
};

class LossCourse {
 public:
  // Takes finite losses, by step. With `may_jump`, there is a known reason for
  // this one to be noisier. Gives a departure once enough of it is known, and
  // one that goes on again every few steps, until MarkReported().
  std::optional<Departure> Add(Point loss, bool may_jump = false);
  // Gives what is known of a departure, as no more losses may come.
  std::optional<Departure> Flush();
  // It then gives none until the loss is back on its course, or has settled.
  void MarkReported();

  // Both are of a departure that has not been reported.
  bool is_departing() const { return open_.has_value(); }
  bool IsSuddenAt(int64_t step) const;

 private:
  // What is usual for the loss over some steps.
  struct Level {
    // The logarithm of how many times this level the loss is.
    double Rise(double loss) const;
    double LeastRise() const;  // That stands out, in a median of a few steps.
    bool GoesFarBeyond(double later, double first) const;

    double value = 0;
    double floor = 0;
    double noise = 0;      // The standard deviation of Rise().
    bool is_sure = false;  // It is of enough steps.
  };
  struct Open {
    Level usual;
    double highest_before = 0;
    bool sudden = false;
    int64_t steady_from = 0;
    bool offered = false;
    std::vector<Point> losses;
  };

  absl::Span<const Point> Latest(size_t count) const;
  Level LevelOf(absl::Span<const Point> losses) const;
  bool Matters(const Level& usual, double loss) const;
  bool IsHigh(const Level& usual, double level) const;
  bool IsBack(const Level& usual, double level) const;
  absl::Span<const Point> SteadyLosses() const;
  void OpenIfJump(double loss);
  void OpenIfRisen(size_t steps);
  std::optional<int64_t> StepOfShift(const Open& open, double reached) const;
  Departure Describe(const Open& open) const;
  void AwaitCalm();
  void StartAnew(absl::Span<const Point> losses);

  std::vector<Point> recent_;
  uint64_t count_ = 0;
  double start_ = 0;
  double highest_ = -std::numeric_limits<double>::infinity();
  bool is_signed_ = false;
  std::optional<Level> best_;
  std::optional<Open> open_;
  Level last_offered_;                  // What was usual before it.
  std::optional<Level> awaited_level_;  // After a report.
  size_t steps_awaited_ = 0;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_INSTABILITY_LOSS_COURSE_H_
