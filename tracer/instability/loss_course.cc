#include "tracer/instability/loss_course.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace nanhound {
namespace {

// All of these count steps.
constexpr size_t kStepsOfStart = 4;
constexpr size_t kStepsOfNow = 10;
constexpr size_t kStepsOfLevel = 40;
constexpr size_t kStepsBeforeJump = 16;
// A jump is held against the steps since the loss came down to its level.
constexpr size_t kStepsOfSteady = 20;   // At least.
constexpr size_t kStepsOfRecord = 100;  // At most.
constexpr size_t kStepsKept = 256;
constexpr size_t kStepsOfSpike = 4;  // At most.
constexpr size_t kStepsToJudgeJump = 12;
constexpr size_t kStepsToJudgeRise = 20;
constexpr size_t kStepsBetweenOffers = 5;
// An unexplained rise that lasts this long is the new course.
constexpr size_t kStepsToAccept = 200;

constexpr double kLeastRise = 1.5;
constexpr double kLeastJump = 2;
// A loss that hovers makes smaller steps by chance.
constexpr double kLeastShift = 3;
constexpr double kJumpOverRecord = 1.5;
// It is a jump however little is known of the noise.
constexpr double kExplosion = 100;
// Six standard deviations of one step, and of a median of kStepsOfNow.
constexpr double kNoisesOfJump = 6;
constexpr double kNoisesOfRise = 2.5;
// A converged loss may well grow tenfold, and still be as good as 0.
constexpr double kLeastShareOfProgress = 0.05;
// That of a mean of a dozen squared errors.
constexpr double kNoiseOfFewSamples = 0.4;
constexpr double kRangesToFloor = 10;

}  // namespace

double LossCourse::Level::Rise(double loss) const {
  return std::log(std::max((loss - floor) / (value - floor), 1e-30));
}

double LossCourse::Level::LeastRise() const {
  return std::max(std::log(kLeastRise), kNoisesOfRise * noise);
}

bool LossCourse::Level::GoesFarBeyond(double later, double first) const {
  return Rise(later) - Rise(first) > std::max(std::log(kLeastJump), 3 * noise);
}

absl::Span<const Point> LossCourse::Latest(size_t count) const {
  return absl::MakeSpan(recent_).last(std::min(count, recent_.size()));
}

LossCourse::Level LossCourse::LevelOf(absl::Span<const Point> losses) const {
  Level level{.value = Median(losses).value,
              .is_sure = losses.size() >= kStepsOfSteady};
  if (is_signed_) {
    const absl::Span<const Point> kept = Latest(kStepsKept);
    const double range =
        Quantile(kept, 0.95).value - Quantile(kept, 0.05).value;
    level.floor =
        level.value - std::max({kRangesToFloor * range, std::abs(level.value),
                                std::numeric_limits<double>::min()});
  }
  // A normal variable's deciles lie 1.28 standard deviations from its median.
  // Only the upper one counts, since a loss may have a long tail towards 0.
  const Point decile =
      losses.size() < kStepsOfNow ? Highest(losses) : Quantile(losses, 0.9);
  level.noise = level.Rise(decile.value) / 1.28;
  return level;
}

bool LossCourse::Matters(const Level& usual, double loss) const {
  return loss - usual.value >= kLeastShareOfProgress * (start_ - usual.value);
}

bool LossCourse::IsHigh(const Level& usual, double level) const {
  return Matters(usual, level) && usual.Rise(level) >= usual.LeastRise();
}

// Between this and IsHigh(), a loss that hovers would come and go.
bool LossCourse::IsBack(const Level& usual, double level) const {
  return !Matters(usual, level) || usual.Rise(level) < usual.LeastRise() / 2;
}

// The steps in which the loss was still on its way down say nothing of how
// high it gets by chance now.
absl::Span<const Point> LossCourse::SteadyLosses() const {
  const Level now = LevelOf(Latest(kStepsOfSteady));
  absl::Span<const Point> losses = Latest(kStepsOfRecord);
  while (losses.size() > kStepsOfSteady &&
         now.Rise(Median(losses.first(kStepsOfNow)).value) >= now.LeastRise()) {
    losses.remove_prefix(1);
  }
  return losses;
}

void LossCourse::OpenIfJump(double loss) {
  if (count_ < kStepsOfStart || loss <= Highest(Latest(kStepsOfSteady)).value)
    return;
  const absl::Span<const Point> steady = SteadyLosses();
  const Level usual = LevelOf(Latest(std::min(kStepsOfLevel, steady.size())));
  const double rise = usual.Rise(loss);
  const bool explodes = rise - usual.Rise(highest_) >= std::log(kExplosion);
  const bool stands_out =
      count_ >= kStepsBeforeJump && Matters(usual, loss) &&
      rise - usual.Rise(Highest(steady).value) >= std::log(kJumpOverRecord) &&
      rise >= std::max(std::log(kLeastJump), kNoisesOfJump * usual.noise);
  if (!explodes && !stands_out) return;
  open_ = {.usual = usual,
           .highest_before = highest_,
           .sudden = true,
           .steady_from = steady.front().step};
}

void LossCourse::OpenIfRisen(size_t steps) {
  const absl::Span<const Point> now = Latest(steps);
  if (!best_ || !IsHigh(*best_, Median(now).value)) return;
  // It began where the loss was last nearer to its course than to that.
  const double halfway = best_->LeastRise() / 2;
  size_t first = recent_.size() - now.size() / 2;
  while (first > 1 && recent_.size() - first < kStepsOfRecord &&
         best_->Rise(std::max(recent_[first - 1].value,
                              recent_[first - 2].value)) > halfway) {
    --first;
  }
  while (first + 1 < recent_.size() &&
         best_->Rise(recent_[first].value) <= halfway) {
    ++first;
  }
  open_ = {.usual = *best_,
           .highest_before = highest_,
           .losses = {recent_.begin() + first, recent_.end()}};
}

std::optional<Departure> LossCourse::Add(Point loss, bool may_jump) {
  if (!is_signed_ && loss.value <= 0) {
    is_signed_ = true;
    best_.reset();
  }
  if (!may_jump && !awaited_level_ && (!open_ || open_->offered))
    OpenIfJump(loss.value);
  if (recent_.size() == 2 * kStepsKept)
    recent_.erase(recent_.begin(), recent_.end() - kStepsKept);
  recent_.push_back(loss);
  highest_ = std::max(highest_, loss.value);
  if (++count_ == kStepsOfStart) start_ = Median(recent_).value;
  if (count_ < kStepsOfStart) return std::nullopt;

  if (awaited_level_) {
    AwaitCalm();
    return std::nullopt;
  }
  if (!open_) {
    OpenIfRisen(kStepsOfNow);
    const Level level = LevelOf(Latest(kStepsOfLevel));
    // A few steps may be low by chance, and tell little of the noise.
    if (!open_ && (!best_ || level.value < best_->value ||
                   (level.is_sure && !best_->is_sure)))
      best_ = level;
    return std::nullopt;
  }

  Open& open = *open_;
  open.losses.push_back(loss);
  const size_t steps = open.losses.size();
  const bool is_over =
      !open.sudden && IsBack(open.usual, Median(Latest(kStepsOfNow)).value);
  const bool is_due = open.sudden ? steps == kStepsToJudgeJump
                                  : steps >= kStepsToJudgeRise &&
                                        steps % kStepsBetweenOffers == 0;
  if (!is_over && !is_due) return std::nullopt;
  Departure departure = Describe(open);
  last_offered_ = open.usual;
  open.offered = true;
  if (departure.shape == Departure::Shape::kShift || steps >= kStepsToAccept) {
    StartAnew(open.losses);
    open_.reset();
  } else if (is_over || open.sudden) {
    open_.reset();
  }
  departure.comes_again = open_.has_value();
  return departure;
}

void LossCourse::AwaitCalm() {
  const double now = Median(Latest(kStepsOfNow)).value;
  const Level lately = LevelOf(Latest(kStepsOfLevel));
  const double worst = std::max(now, lately.value);
  const bool has_settled =
      ++steps_awaited_ >= kStepsToAccept &&
      !IsHigh(LevelOf(Latest(kStepsToAccept).first(kStepsOfLevel)), worst);
  if (!IsBack(*awaited_level_, worst) && !has_settled) return;
  awaited_level_.reset();
  best_ = lately;
}

void LossCourse::StartAnew(absl::Span<const Point> losses) {
  recent_.assign(losses.begin(), losses.end());
  best_ = LevelOf(Latest(kStepsOfLevel));
  start_ = std::max(start_, best_->value);
}

// A jump may be too small to stand out alone, and show only as the loss stays
// up. Its first step is then among the first few of what was taken for a rise.
std::optional<int64_t> LossCourse::StepOfShift(const Open& open,
                                               double reached) const {
  const size_t steps = open.losses.size();
  if (open.sudden || open.offered || steps < kStepsToJudgeRise ||
      steps + kStepsOfSpike > recent_.size()) {
    return std::nullopt;
  }
  const Level& usual = open.usual;
  if (IsBack(usual,
             Median(Latest(steps).subspan(kStepsOfSpike, kStepsOfNow)).value))
    return std::nullopt;
  for (size_t left = steps; left > steps - kStepsOfNow; --left) {
    const auto before = Latest(left + kStepsOfSpike).first(kStepsOfSpike);
    const auto after = Latest(left).first(kStepsOfSpike);
    const double level = Median(after).value;
    const double change = usual.Rise(level) - usual.Rise(Median(before).value);
    const double at_once =
        usual.Rise(after.front().value) - usual.Rise(before.back().value);
    if (change >= std::max(std::log(kLeastShift), usual.LeastRise()) &&
        at_once >= usual.Rise(level) / 2 &&
        !usual.GoesFarBeyond(reached, after.front().value)) {
      return after.front().step;
    }
  }
  return std::nullopt;
}

Departure LossCourse::Describe(const Open& open) const {
  const absl::Span<const Point> losses = open.losses;
  const Level& usual = open.usual;
  Departure departure{.sudden = open.sudden,
                      .step = losses.front().step,
                      .last_step = losses.back().step,
                      .steady_from = open.steady_from,
                      .usual = usual.value,
                      .peak = Highest(losses)};
  double reached = open.sudden ? losses[0].value : usual.value;
  const double first_rise = usual.Rise(reached);
  if (open.sudden && !usual.GoesFarBeyond(departure.peak.value, reached)) {
    departure.shape = Departure::Shape::kShift;
    for (size_t i = 1; i < std::min(losses.size(), kStepsOfSpike + 1); ++i) {
      // One step that is high or low by chance makes no drop.
      const double from = std::min(losses[i - 1].value, losses[0].value);
      const double to =
          std::max(losses[i].value, Median(losses.subspan(i, 3)).value);
      const double drop = usual.Rise(from) - usual.Rise(to);
      if (drop >= std::min(first_rise / 2, std::log(4.0)))
        departure.shape = Departure::Shape::kSpike;
      departure.fell_back |= drop >= first_rise / 2;
    }
  } else {
    for (size_t i = 0; i < losses.size(); ++i)
      reached = std::max(reached, Median(losses.subspan(i, 3)).value);
  }
  if (const std::optional<int64_t> step = StepOfShift(open, reached)) {
    departure.shape = Departure::Shape::kShift;
    departure.step = *step;
  }
  const double rise = reached - usual.value;
  departure.growth = std::exp(usual.Rise(reached));
  if (!is_signed_ && start_ >= kLeastRise * usual.value)
    departure.undone = rise / (start_ - usual.value);
  departure.over_highest = rise / (open.highest_before - usual.value);
  departure.near_zero =
      is_signed_ || usual.value < kLeastShareOfProgress * start_;
  departure.noisy = usual.noise >= kNoiseOfFewSamples;
  departure.lasting = IsHigh(usual, Median(losses).value);
  departure.recovered = IsBack(
      usual, Median(losses.last(std::min(losses.size(), kStepsOfNow))).value);
  return departure;
}

std::optional<Departure> LossCourse::Flush() {
  if (!open_ && !awaited_level_) OpenIfRisen(2);
  if (!open_) return std::nullopt;
  const Departure departure = Describe(*open_);
  last_offered_ = open_->usual;
  open_.reset();
  return departure;
}

void LossCourse::MarkReported() {
  awaited_level_ = last_offered_;
  steps_awaited_ = 0;
  open_.reset();
}

bool LossCourse::IsSuddenAt(int64_t step) const {
  return open_ && open_->sudden && open_->losses.front().step == step;
}

}  // namespace nanhound
