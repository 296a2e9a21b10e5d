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
constexpr size_t kStepsOfRecord = 100;  // A jump tops all of these.
constexpr size_t kStepsKept = 256;
constexpr size_t kStepsOfSpike = 4;  // At most.
constexpr size_t kStepsToJudgeJump = 12;
constexpr size_t kStepsToJudgeRise = 20;
constexpr size_t kStepsBetweenOffers = 5;
// An unexplained rise that lasts this long is the new course.
constexpr size_t kStepsToAccept = 200;

constexpr double kLeastRise = 1.5;
constexpr double kLeastJump = 2;
constexpr double kJumpOverRecord = 1.5;
// It is a jump however little is known of the noise.
constexpr double kExplosion = 100;
// Six standard deviations of one step, and of a median of kStepsOfNow.
constexpr double kNoisesOfJump = 6;
constexpr double kNoisesOfRise = 2.5;
// A converged loss may well grow tenfold, and still be as good as 0.
constexpr double kLeastShareOfProgress = 0.05;
constexpr double kRangesToFloor = 10;

}  // namespace

double LossCourse::Level::Rise(double loss) const {
  return std::log(std::max((loss - floor) / (value - floor), 1e-30));
}

double LossCourse::Level::LeastRise() const {
  return std::max(std::log(kLeastRise), kNoisesOfRise * noise);
}

absl::Span<const Point> LossCourse::Latest(size_t count) const {
  return absl::MakeSpan(recent_).last(std::min(count, recent_.size()));
}

LossCourse::Level LossCourse::LevelOf(absl::Span<const Point> losses) const {
  Level level{Median(losses).value};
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
  level.noise = level.Rise(Quantile(losses, 0.9).value) / 1.28;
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

std::optional<LossCourse::Level> LossCourse::LevelBelowJump(double loss) const {
  if (count_ < kStepsOfStart) return std::nullopt;
  const double record = Highest(Latest(kStepsOfRecord)).value;
  if (loss <= record) return std::nullopt;
  const Level usual = LevelOf(Latest(kStepsOfLevel));
  const double rise = usual.Rise(loss);
  const bool explodes = rise - usual.Rise(highest_) >= std::log(kExplosion);
  const bool stands_out =
      count_ >= kStepsBeforeJump && Matters(usual, loss) &&
      rise - usual.Rise(record) >= std::log(kJumpOverRecord) &&
      rise >= std::max(std::log(kLeastJump), kNoisesOfJump * usual.noise);
  return explodes || stands_out ? std::optional(usual) : std::nullopt;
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
  if (!may_jump && !awaited_level_ && (!open_ || open_->offered)) {
    if (const std::optional<Level> usual = LevelBelowJump(loss.value))
      open_ = {.usual = *usual, .highest_before = highest_, .sudden = true};
  }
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
    if (!open_ && (!best_ || level.value < best_->value)) best_ = level;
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

Departure LossCourse::Describe(const Open& open) const {
  const absl::Span<const Point> losses = open.losses;
  const Level& usual = open.usual;
  Departure departure{.sudden = open.sudden,
                      .step = losses.front().step,
                      .last_step = losses.back().step,
                      .usual = usual.value,
                      .peak = Highest(losses)};
  double reached = open.sudden ? losses[0].value : usual.value;
  const double first_rise = usual.Rise(reached);
  if (open.sudden && usual.Rise(departure.peak.value) - first_rise <=
                         std::max(std::log(kLeastJump), 3 * usual.noise)) {
    departure.shape = Departure::Shape::kShift;
    for (size_t i = 1; i < std::min(losses.size(), kStepsOfSpike + 1); ++i) {
      const double drop =
          usual.Rise(losses[i - 1].value) - usual.Rise(losses[i].value);
      if (drop >= std::min(first_rise / 2, std::log(4.0)))
        departure.shape = Departure::Shape::kSpike;
      departure.fell_back |= drop >= first_rise / 2;
    }
  } else {
    for (size_t i = 0; i < losses.size(); ++i)
      reached = std::max(reached, Median(losses.subspan(i, 3)).value);
  }
  const double rise = reached - usual.value;
  departure.growth = std::exp(usual.Rise(reached));
  if (!is_signed_ && start_ >= kLeastRise * usual.value)
    departure.undone = rise / (start_ - usual.value);
  departure.over_highest = rise / (open.highest_before - usual.value);
  departure.near_zero =
      is_signed_ || usual.value < kLeastShareOfProgress * start_;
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
