// Measuring every module costs too much for each step, but a fixed interval
// would miss what happens within it.
#ifndef NANHOUND_TRACER_INSTABILITY_SAMPLE_SCHEDULE_H_
#define NANHOUND_TRACER_INSTABILITY_SAMPLE_SCHEDULE_H_

#include <algorithm>
#include <cstdint>

namespace nanhound {

// Samples one step in `every`, and more at the start and while something moves.
// However much moves, the further samples come to one step in 25.
class SampleSchedule {
 public:
  explicit SampleSchedule(int64_t every) : every_(every) {}

  // Call it once for each step, from 1 on.
  bool Samples(int64_t step, bool something_moves) {
    credit_ = std::min(credit_ + 1, kMostCredit);
    if (something_moves) interval_ = std::min(interval_, kDenseInterval);
    if (step % every_ != 0) {
      if (step - last_ < interval_ || credit_ < kCostOfSample) return false;
      credit_ -= kCostOfSample;
    }
    last_ = step;
    interval_ = std::min(2 * interval_, every_);
    return true;
  }
  int64_t last() const { return last_; }

 private:
  static constexpr int64_t kDenseInterval = 4;
  static constexpr int64_t kCostOfSample = 25;
  static constexpr int64_t kMostCredit = 40 * kCostOfSample;

  const int64_t every_;
  int64_t last_ = 0;
  int64_t interval_ = 1;
  int64_t credit_ = kMostCredit;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_INSTABILITY_SAMPLE_SCHEDULE_H_
