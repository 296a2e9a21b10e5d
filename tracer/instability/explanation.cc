#include "tracer/instability/explanation.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"

namespace nanhound {
namespace {

using Shape = Departure::Shape;

// When a sampled measure counts as having moved. They stand in the order in
// which they are taken for the first mover: a later one may follow from an
// earlier one, or from the loss itself.
struct Sign {
  Measure measure;
  double factor;
  // Logits below this are no harm: a softmax still tells them apart in bf16.
  double least;
  // It can come ahead of the loss, and no change of the data moves it much.
  bool leads;
};
constexpr Sign kSigns[] = {{pb::Series::ATTENTION_LOGIT, 4, 64, true},
                           {pb::Series::LOGIT_DRIFT, 4, 32, true},
                           {pb::Series::DENOMINATOR, 10, 0, true},
                           {pb::Series::ACTIVATION, 10, 0, false},
                           {pb::Series::MOMENT_RATIO, 4, 9, false},
                           {pb::Series::GRADIENT, 10, 0, false},
                           {pb::Series::UPDATE, 10, 0, false}};

constexpr int64_t kStepsOfUsualGradient = 100;
constexpr int64_t kStepsOfUsualRate = 50;  // At least.
constexpr int64_t kStepsToTakeEffect = 10;
constexpr int64_t kStepsToAwaitSign = 50;
constexpr double kRateFactor = 2;
// A linear warm-up gains a third in its latest quarter, however long it is.
constexpr double kRateOfWarmUp = 1.2;
constexpr double kOverEarlierRates = 1.5;
constexpr double kHugeGradient = 10;  // Times its usual highs.
// No loss that wanders or grows by nature gets this far.
constexpr double kGrowthBeyondDoubt = 30;

struct Movement {
  const Series* series = nullptr;
  Point before;
  Point after;
  double step = 0;  // At which it was halfway, between the samples.
  uint32_t other_modules = 0;

  Measure measure() const { return series->key.measure; }
};

// How many times worse `after` is.
double Growth(Measure measure, const Point& before, const Point& after) {
  return measure == pb::Series::DENOMINATOR ? before.value / after.value
                                            : after.value / before.value;
}

class Explainer {
 public:
  Explainer(const Departure& departure, const LossFacts& facts,
            const History& history)
      : departure_(departure),
        facts_(facts),
        history_(history),
        age_(departure.step - facts.first_step) {
    ReadRate();
    ReadGradientNorm();
    for (const Sign& sign : kSigns) ReadSign(sign);
  }

  std::optional<Explanation> Decide() const {
    // A schedule that restarts is meant to shake the model.
    if (rate_restarted_ && departure_.over_highest < 2) return std::nullopt;
    if (rate_jumped_) return Describe(Lead::kRate);
    if (gradient_jumped_once_ && departure_.lasting && !rate_ && !leader_ &&
        !facts_.has_rival) {
      return Describe(Lead::kBatch);
    }
    if (departure_.sudden && !gradient_jumped_before_ &&
        (facts_.from_few_samples ||
         (departure_.shape != Shape::kRise && !rate_ && !leader_))) {
      return IsBadBatch() ? std::optional(Describe(Lead::kBatch))
                          : std::nullopt;
    }
    if (departure_.shape == Shape::kShift && !gradient_jumped_before_ &&
        !leader_ && (departure_.sudden || !warm_up_)) {
      return std::nullopt;
    }
    if (!rate_ && !leader_ && !IsBeyondItsGradient() && !WasUndoneByUpdates())
      return std::nullopt;
    // Any loss wobbles more at a higher rate.
    if (!leader_ && !departure_.lasting && departure_.growth < 3 &&
        departure_.undone.value_or(0) < 0.25) {
      return std::nullopt;
    }
    // A sign that is still growing would say where to look.
    if (!leader_ && departure_.comes_again &&
        departure_.last_step - departure_.step < kStepsToAwaitSign) {
      return std::nullopt;
    }
    return Describe(warm_up_ && !leader_ ? Lead::kRate : Lead::kSign);
  }

 private:
  enum class Lead { kBatch, kRate, kSign };

  const Series* OfRun(Measure measure) const {
    return history_.Find({measure, facts_.optimizer});
  }

  void ReadRate() {
    const Series* rates = OfRun(pb::Series::LEARNING_RATE);
    if (rates == nullptr) return;
    const int64_t step = departure_.step;
    const auto before =
        rates->Between(step - std::max(kStepsOfUsualRate, age_ / 4), step - 1);
    if (before.empty()) return;
    // The last of the lowest, which is where the rise began.
    const Point low = *std::min_element(
        before.rbegin(), before.rend(),
        [](const Point& a, const Point& b) { return a.value < b.value; });
    const Point high = Highest(rates->Between(low.step, departure_.peak.step));
    const Point earlier = Highest(rates->Between(0, low.step));
    if (high.value > kRateOfWarmUp * earlier.value)
      warm_up_ = {rates, low, high};
    if (high.value <= kRateFactor * low.value) return;
    rate_restarted_ = high.value < kOverEarlierRates * earlier.value;
    if (rate_restarted_) return;
    rate_ = {rates, low, high};
    // A few high losses by chance make a rise seem to begin before its cause.
    const int64_t begun =
        departure_.sudden
            ? step
            : std::min(step + kStepsToTakeEffect, departure_.peak.step);
    const auto lately = rates->Between(step - kStepsToTakeEffect, begun - 1);
    for (size_t i = 1; i < lately.size(); ++i) {
      if (lately[i].value < 1.5 * kRateFactor * lately[i - 1].value ||
          lately[i - 1].value == 0) {
        continue;
      }
      rate_jumped_ = true;
      rate_ = {rates, lately[i - 1], lately[i]};
    }
  }

  void ReadGradientNorm() {
    const Series* norms = OfRun(pb::Series::GRADIENT_NORM);
    if (norms == nullptr) return;
    const int64_t step = departure_.step;
    const auto before = norms->Between(
        std::max(step - kStepsOfUsualGradient, departure_.steady_from),
        step - 2);
    const auto since = norms->Between(step - 1, departure_.last_step);
    if (before.empty() || since.empty()) return;
    const Point usual = Median(before);
    const double noisy = Quantile(before, 0.95).value;
    const Point peak = Highest(since);
    gradient_growth_ = peak.value / noisy;
    // The update before the jump was far too large, so no batch made the jump.
    gradient_jumped_before_ =
        since[0].step == step - 1 && since[0].value >= 3 * noisy;
    // A new task keeps the gradient up for as long as the loss.
    const auto next = norms->Between(step + 1, step + 3);
    gradient_jumped_once_ = peak.step == step && !gradient_jumped_before_ &&
                            gradient_growth_ >= kHugeGradient &&
                            !next.empty() &&
                            peak.value >= 3 * Highest(next).value;
    if (peak.value >= 2 * noisy) gradient_ = {norms, usual, peak};
  }

  std::optional<Movement> MovementOf(const Series& series,
                                     const Sign& sign) const {
    // A sign may have been growing long before the loss shows it.
    const int64_t late = departure_.step - age_ / 4;
    auto before = series.Between(facts_.first_step + age_ / 4, late - 1);
    if (before.empty()) before = series.Between(facts_.first_step, late - 1);
    const auto since = series.Between(late, departure_.last_step);
    if (before.empty() || since.empty()) return std::nullopt;
    Movement movement{&series, Median(before)};
    const auto growth = [&](const Point& point) {
      return Growth(sign.measure, movement.before, point);
    };
    movement.after = *absl::c_max_element(
        since,
        [&](const Point& a, const Point& b) { return growth(a) < growth(b); });
    if (!std::isfinite(growth(movement.after)) ||
        growth(movement.after) < sign.factor ||
        movement.after.value < sign.least) {
      return std::nullopt;
    }
    const auto way = series.Between(movement.before.step, movement.after.step);
    const double halfway = std::sqrt(sign.factor);
    size_t past = way.size() - 1;
    while (growth(way[past - 1]) >= halfway) --past;
    const double from = std::max(growth(way[past - 1]), 1.0);
    const double share =
        std::log(halfway / from) / std::log(growth(way[past]) / from);
    movement.step =
        way[past - 1].step + share * (way[past].step - way[past - 1].step);
    return movement;
  }

  // Of the modules in which it moved, the first stands for all.
  void ReadSign(const Sign& sign) {
    std::vector<Movement> movements;
    for (const Series& series : history_.all()) {
      if (series.key.measure != sign.measure) continue;
      if (const auto movement = MovementOf(series, sign))
        movements.push_back(*movement);
    }
    if (movements.empty()) return;
    Movement first = *absl::c_min_element(
        movements,
        [](const Movement& a, const Movement& b) { return a.step < b.step; });
    first.other_modules = movements.size() - 1;
    const bool goes_ahead =
        sign.leads && leader_ && first.step < signs_[0].step;
    signs_.insert(goes_ahead ? signs_.begin() : signs_.end(), first);
    leader_ |= sign.leads;
  }

  bool IsBadBatch() const {
    // Cross-entropy and L1 bound the gradient, however wrong a sample is.
    if (gradient_growth_ < 2) {
      return facts_.from_few_samples && departure_.growth >= 5 &&
             !departure_.near_zero && !facts_.has_rival;
    }
    if (departure_.shape == Shape::kShift) return departure_.over_highest >= 10;
    if (departure_.over_highest >= 5) return true;
    if (facts_.has_rival) return false;
    if (departure_.lasting) return true;
    // A noisy loss now and then meets a sample that is merely hard.
    return !departure_.near_zero && departure_.growth >= 3 &&
           (!departure_.noisy || gradient_growth_ >= kHugeGradient);
  }

  // A higher loss has a larger gradient anyway, by up to the same factor.
  bool IsBeyondItsGradient() const {
    if (gradient_growth_ < 3) return false;
    if (facts_.has_rival || !departure_.undone)
      return departure_.growth >= kGrowthBeyondDoubt;
    return *departure_.undone >= 0.5 ||
           gradient_growth_ >= 3 * departure_.growth;
  }

  bool Moved(Measure measure) const {
    return absl::c_any_of(signs_, [&](const Movement& sign) {
      return sign.measure() == measure;
    });
  }

  // As when the weights decay away. New data also makes the updates grow, but
  // through the gradients.
  bool WasUndoneByUpdates() const {
    return !facts_.has_rival && departure_.lasting &&
           departure_.undone.value_or(0) >= 0.5 && Moved(pb::Series::UPDATE) &&
           !gradient_ && !Moved(pb::Series::GRADIENT) &&
           !Moved(pb::Series::MOMENT_RATIO);
  }

  // A measure of parameters has no line, but their module's output has.
  std::optional<OpContext> ContextOf(const Series& series) const {
    if (series.context) return series.context;
    const Series* outputs =
        history_.Find({pb::Series::ACTIVATION, 0, series.key.module});
    return outputs ? outputs->context : std::nullopt;
  }

  Explanation Describe(Lead lead) const {
    std::vector<Movement> movements = signs_;
    if (gradient_) {
      movements.insert(movements.empty() || lead == Lead::kSign
                           ? movements.end()
                           : movements.begin(),
                       *gradient_);
    }
    if (const auto& rate = rate_ ? rate_ : warm_up_) {
      const bool is_second = lead != Lead::kRate && !movements.empty();
      movements.insert(movements.begin() + (is_second ? 1 : 0), *rate);
    }
    Explanation explanation;
    pb::Instability& out = explanation.instability;
    out.set_optimizer(facts_.optimizer);
    out.set_by_batch(lead == Lead::kBatch);
    // Weights that an update has spoilt give a high loss on any batch.
    out.set_or_by_update(lead == Lead::kBatch && !facts_.from_few_samples &&
                         !departure_.fell_back);
    out.set_recovered(departure_.recovered);
    out.set_last_step(departure_.last_step);
    const Series* losses = OfRun(pb::Series::LOSS);
    *out.mutable_loss() = ToProto(
        {losses, {departure_.step - 1, departure_.usual}, departure_.peak});
    for (const Movement& movement : movements)
      *out.add_movements() = ToProto(movement);
    explanation.context =
        ContextOf(lead == Lead::kBatch ? *losses : *movements[0].series);
    return explanation;
  }

  static pb::Instability::Movement ToProto(const Movement& movement) {
    pb::Instability::Movement out;
    out.set_measure(movement.measure());
    out.set_module(movement.series->key.module);
    out.set_step_before(movement.before.step);
    out.set_before(movement.before.value);
    out.set_step_after(movement.after.step);
    out.set_after(movement.after.value);
    out.set_other_modules(movement.other_modules);
    return out;
  }

  const Departure& departure_;
  const LossFacts& facts_;
  const History& history_;
  const int64_t age_;
  std::optional<Movement> rate_;  // It rose beyond all earlier rates.
  // It did so at any pace. That is no ground for a warning, but explains one.
  std::optional<Movement> warm_up_;
  bool rate_jumped_ = false;     // It did so in one step.
  bool rate_restarted_ = false;  // It rose to where it had been before.
  std::optional<Movement> gradient_;
  double gradient_growth_ = 1;  // Over the highest of its usual values.
  bool gradient_jumped_before_ = false;
  bool gradient_jumped_once_ = false;  // In the departure's first step alone.
  std::vector<Movement> signs_;
  bool leader_ = false;  // The first of the signs is one that leads.
};

}  // namespace

std::optional<Explanation> Explain(const Departure& departure,
                                   const LossFacts& facts,
                                   const History& history) {
  return Explainer(departure, facts, history).Decide();
}

bool RateRoseSince(const History& history, uint32_t optimizer, int64_t step) {
  const Series* rates = history.Find({pb::Series::LEARNING_RATE, optimizer});
  if (rates == nullptr) return false;
  const auto since = rates->Between(step, rates->points.back().step);
  return !since.empty() && since.back().value > kRateFactor * since[0].value;
}

bool SignsMovedAt(const History& history, int64_t step) {
  return absl::c_any_of(history.all(), [&](const Series& series) {
    const std::vector<Point>& points = series.points;
    const Sign* sign = absl::c_find_if(kSigns, [&](const Sign& other) {
      return other.measure == series.key.measure;
    });
    return sign != std::end(kSigns) && sign->leads && points.size() >= 2 &&
           points.back().step == step &&
           points.back().value >= sign->least / sign->factor &&
           Growth(sign->measure, points.end()[-2], points.back()) >=
               std::sqrt(sign->factor);
  });
}

}  // namespace nanhound
