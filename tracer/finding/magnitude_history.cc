#include "tracer/finding/magnitude_history.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "tracer/ops/argument_codec.h"
#include "tracer/site/site_table.h"

namespace nanhound {
namespace {

constexpr uint32_t kDefaultEvery = 50;
constexpr uint32_t kEveryWhenWatching = 100;
// Scanning all of a step this small costs next to nothing.
constexpr uint64_t kSmallStepBytes = 32 << 20;
constexpr size_t kMaxSites = 16384;
constexpr size_t kMaxPoints = 128;
constexpr size_t kSitesShown = 20;
// Beyond this it is a mask, such as finfo.min, and not a measurement.
constexpr double kMaskLike = 1e30;

// Merges the older half of the points in pairs, so recent steps stay sharp.
void Thin(std::vector<std::pair<int64_t, double>>& points) {
  const size_t pairs = points.size() / 4;
  for (size_t i = 0; i < pairs; ++i) {
    const auto& a = points[2 * i];
    const auto& b = points[2 * i + 1];
    points[i] = {(a.first + b.first) / 2, std::max(a.second, b.second)};
  }
  points.erase(points.begin() + pairs, points.begin() + 2 * pairs);
}

}  // namespace

uint32_t SamplingInterval(const pb::Options& options) {
  if (options.has_history_every()) return options.history_every();
  return options.watch() ? kEveryWhenWatching : kDefaultEvery;
}

MagnitudeHistory::MagnitudeHistory(const pb::Options& options)
    : every_(options.has_history_every() || options.watch()
                 ? std::optional(SamplingInterval(options))
                 : std::nullopt) {}

bool MagnitudeHistory::Samples(int64_t step,
                               uint64_t bytes_of_last_step) const {
  if (every_) return *every_ != 0 && step % *every_ == 0;
  return step % kDefaultEvery == 0 || bytes_of_last_step <= kSmallStepBytes;
}

void MagnitudeHistory::Add(const Op& op) {
  scaler_in_use_ |= op.scales_loss;
  if (op.scales_loss) return;
  Series* series = nullptr;
  for (const Operand& output : op.outputs) {
    if (!output.value->measured) continue;
    if (series == nullptr) {
      const uint64_t site = SiteTable::Get().SiteKey(op.context);
      if (sites_.size() >= kMaxSites && !sites_.contains(site)) return;
      series = &sites_.try_emplace(site, Series{op.context, output.dtype})
                    .first->second;
    }
    if (output.dtype != series->dtype) continue;
    auto& points = series->points;
    if (points.empty() || points.back().first != op.context.step) {
      if (points.size() == kMaxPoints) Thin(points);
      points.emplace_back(op.context.step, 0);
    }
    const double size = output.value->census.max_abs;
    points.back().second = std::max(points.back().second, size);
    series->peak = std::max(series->peak, size);
  }
}

void MagnitudeHistory::Summarise(absl::FunctionRef<bool(uint64_t)> wanted,
                                 pb::Summary* summary) const {
  std::vector<std::pair<uint64_t, const Series*>> ranked;
  ranked.reserve(sites_.size());
  for (const auto& [site, series] : sites_) ranked.emplace_back(site, &series);
  std::sort(ranked.begin(), ranked.end(), [](const auto& a, const auto& b) {
    return a.second->peak > b.second->peak;
  });
  size_t shown = 0;
  for (const auto& [site, series] : ranked) {
    // GradScaler keeps the gradients close to the limit on purpose.
    const bool scaled = scaler_in_use_ && series->context.phase != pb::FORWARD;
    const bool tight =
        shown < kSitesShown && series->peak < kMaskLike && !scaled;
    if (!tight && !wanted(site)) continue;
    shown += tight ? 1 : 0;
    pb::History* history = summary->add_history();
    *history->mutable_site() = FullSite(series->context);
    history->set_dtype(DtypeName(series->dtype));
    for (const auto& [step, size] : series->points) {
      history->add_steps(step);
      history->add_max_abs(size);
    }
  }
  if (!every_) {
    summary->set_sampling(absl::StrCat(
        "every step that writes under 32 MiB, else one in ", kDefaultEvery));
  } else if (*every_ != 0) {
    summary->set_sampling(absl::StrCat("one step in ", *every_));
  }
}

}  // namespace nanhound
