#include "proto/run/blind_spots.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"

namespace nanhound {
namespace {

std::vector<std::string> BlindSpotsOf(const TraceReader& trace) {
  std::vector<std::string> spots;
  const pb::Summary& summary = trace.summary();
  for (const pb::Coverage::Gap& gap : summary.coverage().unchecked()) {
    if (!gap.blinding()) continue;
    spots.push_back(absl::StrCat(gap.what(), gap.remedy().empty() ? "" : "; ",
                                 gap.remedy()));
  }
  // A full disk or a damaged file explains a missing end better than a kill.
  if (!spots.empty() || !trace.problems().empty()) return spots;
  if (!summary.finished() &&
      (!trace.header().helper() || summary.steps() > 0)) {
    spots.emplace_back(
        "the last ops of a process that was killed, called os._exit or is "
        "still running; let it end by itself, or use --max-steps");
  }
  return spots;
}

}  // namespace

std::vector<std::string> BlindSpots(const Run& run) {
  // The processes of a job often share a cause, which is then given once.
  std::vector<std::pair<std::string, std::set<int>>> ranks_by_spot;
  for (const auto& trace : run.traces) {
    for (const std::string& spot : BlindSpotsOf(*trace)) {
      auto same =
          std::find_if(ranks_by_spot.begin(), ranks_by_spot.end(),
                       [&](const auto& known) { return known.first == spot; });
      if (same == ranks_by_spot.end())
        same = ranks_by_spot.insert(same, {spot, {}});
      if (trace->header().world_size() > 1)
        same->second.insert(trace->header().rank());
    }
  }
  std::vector<std::string> spots;
  spots.reserve(ranks_by_spot.size() + run.problems.size());
  for (const auto& [spot, ranks] : ranks_by_spot) {
    spots.push_back(
        ranks.empty()
            ? spot
            : absl::StrCat(ranks.size() == 1 ? "on rank " : "on ranks ",
                           absl::StrJoin(ranks, ", "), ", ", spot));
  }
  for (const std::string& problem : run.problems) {
    spots.push_back(absl::StrCat("what a trace should hold: ",
                                 absl::StripSuffix(problem, ".")));
  }
  return spots;
}

}  // namespace nanhound
