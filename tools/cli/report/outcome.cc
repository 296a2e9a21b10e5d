#include "tools/cli/report/outcome.h"

#include <cstdint>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "proto/print/phrases.h"
#include "proto/run/blind_spots.h"

namespace nanhound {

std::string BlindPhrase(const Run& run) {
  constexpr size_t kMaxSpots = 3;
  std::vector<std::string> spots = BlindSpots(run);
  if (spots.empty()) return "";
  if (spots.size() > kMaxSpots) {
    const size_t more = spots.size() - kMaxSpots;
    spots.resize(kMaxSpots);
    spots.push_back(absl::StrCat(more, " more, which show --json lists"));
  }
  return absl::StrCat("the run was not fully checked. Missed: ",
                      absl::StrJoin(spots, ". Also: "), ".");
}

std::string QuietPhrase(const Run& run) {
  const pb::Summary total = TotalSummary(run);
  const uint64_t ops = total.coverage().ops();
  if (ops == 0) return "no PyTorch op was seen, so nothing was checked.";
  std::string phrase = (total.finished() ? "no findings in "
                                         : "nothing was found in the first ") +
                       Count(ops, "op");
  if (total.steps() > 0) {
    absl::StrAppend(&phrase, " over ", Count(total.steps(), "step"));
  }
  if (run.traces.size() > 1) {
    absl::StrAppend(&phrase, ", in ", run.traces.size(), " processes");
  }
  if (total.promoted_ops() > 0) {
    absl::StrAppend(&phrase, "; the fix ran ",
                    Count(total.promoted_ops(), "op"), " in fp32");
  }
  return phrase + (total.finished() ? "." : "; a helper process was killed.");
}

}  // namespace nanhound
