#include "proto/run/run_facts.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"

namespace nanhound {

const pb::Op* OriginOp(const pb::Finding& finding) {
  const pb::Slice& slice = finding.slice();
  if (slice.origin() >= static_cast<uint32_t>(slice.ops_size())) return nullptr;
  return &slice.ops(slice.origin());
}

int FindingNumber(const Run& run, const RunFinding& found) {
  return &found - run.findings.data();
}

pb::Summary TotalSummary(const Run& run) {
  pb::Summary total;
  total.set_finished(true);
  pb::Coverage& sum = *total.mutable_coverage();
  absl::flat_hash_map<std::string, pb::Coverage::Gap*> gaps;
  for (const auto& trace : run.traces) {
    const pb::Summary& summary = trace->summary();
    total.set_finished(total.finished() && summary.finished());
    total.set_steps(std::max(total.steps(), summary.steps()));
    total.set_promoted_ops(total.promoted_ops() + summary.promoted_ops());
    if (summary.has_last_loss() && !total.has_last_loss()) {
      total.set_last_loss(summary.last_loss());
    }
    const pb::Coverage& part = summary.coverage();
    sum.set_ops(sum.ops() + part.ops());
    sum.set_written_bytes(sum.written_bytes() + part.written_bytes());
    sum.set_scanned_bytes(sum.scanned_bytes() + part.scanned_bytes());
    sum.set_copied_bytes(sum.copied_bytes() + part.copied_bytes());
    sum.set_peak_window_bytes(
        std::max(sum.peak_window_bytes(), part.peak_window_bytes()));
    for (const pb::Coverage::Gap& gap : part.unchecked()) {
      pb::Coverage::Gap*& same = gaps[gap.what()];
      if (same == nullptr) {
        same = sum.add_unchecked();
        *same = gap;
      } else {
        same->set_count(same->count() + gap.count());
      }
    }
  }
  return total;
}

pb::Environment KnownEnvironment(const TraceReader& trace,
                                 const pb::Finding* finding) {
  pb::Environment environment = trace.header().environment();
  environment.MergeFrom(trace.summary().environment());
  if (finding != nullptr) environment.MergeFrom(finding->environment());
  return environment;
}

std::vector<std::string> SortedEntries(
    const google::protobuf::Map<std::string, std::string>& entries,
    const std::string& separator) {
  std::vector<std::string> sorted;
  for (const auto& [name, value] : entries) {
    sorted.push_back(absl::StrCat(name, separator, value));
  }
  std::sort(sorted.begin(), sorted.end());
  return sorted;
}

}  // namespace nanhound
