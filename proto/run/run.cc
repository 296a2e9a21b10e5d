#include "proto/run/run.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <system_error>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "proto/base/status_macros.h"
#include "proto/base/text.h"
#include "proto/io/trace_folder.h"
#include "proto/names.h"
#include "proto/run/merge.h"

namespace nanhound {
namespace {

// Traces that were opened, and why others were not.
struct Opened {
  void Add(const std::string& path) {
    auto trace = TraceReader::Open(path);
    if (trace.ok()) {
      traces.push_back(*std::move(trace));
    } else {
      errors.push_back(trace.status());
    }
  }

  void Take(Opened other) {
    for (auto& trace : other.traces) traces.push_back(std::move(trace));
    errors.insert(errors.end(), other.errors.begin(), other.errors.end());
  }

  int WorldSize() const {
    int size = 0;
    for (const auto& trace : traces) {
      size = std::max(size, trace->header().world_size());
    }
    return size;
  }

  // Leaves out a launcher such as torchrun, which has rank 0 only by default.
  absl::flat_hash_set<int> Ranks() const {
    absl::flat_hash_set<int> ranks;
    for (const auto& trace : traces) {
      const pb::Header& header = trace->header();
      if (header.world_size() > 1) ranks.insert(header.rank());
    }
    return ranks;
  }

  std::vector<std::unique_ptr<TraceReader>> traces;
  std::vector<absl::Status> errors;
};

// Each host of a job has its own `nanhound run`, and so its own run id.
void AddOtherHosts(const std::vector<TraceFile>& files, Opened& run) {
  const int world_size = run.WorldSize();
  if (world_size <= 1) return;
  absl::flat_hash_set<int> ranks = run.Ranks();
  absl::flat_hash_set<std::string> hosts;
  for (const TraceFile& latest : files) {
    if (std::ssize(ranks) >= world_size) return;
    if (!hosts.insert(latest.host).second) continue;
    if (latest.run_id == files.front().run_id) continue;
    Opened host;
    for (const TraceFile& file : files) {
      if (file.host == latest.host && file.run_id == latest.run_id) {
        host.Add(file.path);
      }
    }
    const absl::flat_hash_set<int> supplied = host.Ranks();
    if (host.WorldSize() == world_size &&
        std::none_of(supplied.begin(), supplied.end(),
                     [&](int rank) { return ranks.contains(rank); })) {
      ranks.insert(supplied.begin(), supplied.end());
      run.Take(std::move(host));
    }
  }
}

Opened OpenLatestRun(const std::string& folder) {
  Opened run;
  const absl::StatusOr<std::vector<TraceFile>> files = ListTraces(folder);
  if (!files.ok()) {
    run.errors.push_back(files.status());
  } else if (files->empty()) {
    run.errors.push_back(absl::NotFoundError(
        absl::StrCat(Printable(folder), " holds no trace")));
  } else {
    for (const TraceFile& file : *files) {
      if (file.run_id == files->front().run_id) run.Add(file.path);
    }
    AddOtherHosts(*files, run);
  }
  return run;
}

Run Merge(Opened opened) {
  Run run;
  absl::flat_hash_set<std::string> seen;
  for (auto& trace : opened.traces) {
    std::error_code error;
    const std::string real = std::filesystem::canonical(trace->path(), error);
    if (error || seen.insert(real).second) {
      run.traces.push_back(std::move(trace));
    }
  }
  const auto order = [](const auto& trace) {
    const pb::Header& header = trace->header();
    return std::tuple(header.rank(), header.start_time_ns(), header.pid());
  };
  std::stable_sort(
      run.traces.begin(), run.traces.end(),
      [&](const auto& a, const auto& b) { return order(a) < order(b); });
  for (const absl::Status& error : opened.errors) {
    run.problems.push_back(absl::StrCat(error.message(), "."));
  }
  for (const auto& trace : run.traces) {
    run.problems.insert(run.problems.end(), trace->problems().begin(),
                        trace->problems().end());
  }
  run.findings = MergeFindings(run.traces);
  return run;
}

}  // namespace

absl::StatusOr<Run> OpenRun(const std::vector<std::string>& paths) {
  if (paths.empty()) return absl::InvalidArgumentError("no trace was named");
  Opened opened;
  for (const std::string& path : paths) {
    if (std::error_code error; std::filesystem::is_directory(path, error)) {
      opened.Take(OpenLatestRun(path));
    } else {
      opened.Add(path);
    }
  }
  if (opened.traces.empty()) return opened.errors.front();
  return Merge(std::move(opened));
}

absl::StatusOr<Run> OpenRunById(const std::string& folder,
                                absl::string_view run_id) {
  NANHOUND_ASSIGN_OR_RETURN(const std::vector<TraceFile> files,
                            ListTraces(folder));
  Opened opened;
  for (const TraceFile& file : files) {
    if (file.run_id == run_id) opened.Add(file.path);
  }
  return Merge(std::move(opened));
}

absl::StatusOr<const RunFinding*> PickFinding(const Run& run, int number) {
  if (run.findings.empty()) {
    return absl::NotFoundError("the run has no findings");
  }
  if (number < 0 || number >= std::ssize(run.findings)) {
    return absl::OutOfRangeError(absl::StrCat("there is no finding ", number,
                                              ": the run's findings are 0 to ",
                                              run.findings.size() - 1));
  }
  return &run.findings[number];
}

const RunFinding* FirstSavedStep(const Run& run) {
  for (const RunFinding& found : run.findings) {
    if (HoldsStep(found.finding.kind())) return &found;
  }
  return nullptr;
}

std::string ReplayResultPath(const RunFinding& finding) {
  return absl::StrCat(absl::StripSuffix(finding.trace->path(), ".trace"),
                      ".replay-", finding.finding.id(), ".json");
}

std::string ComparisonPath(const RunFinding& finding) {
  return absl::StrCat(absl::StripSuffix(finding.trace->path(), ".trace"),
                      ".compare-", finding.finding.id(), ".pb");
}

const pb::Op* OriginOp(const pb::Finding& finding) {
  if (HoldsStep(finding.kind())) return nullptr;
  const pb::Slice& slice = finding.slice();
  if (slice.origin() >= static_cast<uint32_t>(slice.ops_size())) return nullptr;
  return &slice.ops(slice.origin());
}

int FindingNumber(const Run& run, const RunFinding& found) {
  return &found - run.findings.data();
}

std::map<int64_t, double> PointsOf(const pb::Series& series) {
  std::map<int64_t, double> points;
  int64_t step = 0;
  for (int i = 0; i < std::min(series.step_gaps_size(), series.values_size());
       ++i) {
    step += series.step_gaps(i);
    if (std::isfinite(series.values(i))) points[step] = series.values(i);
  }
  return points;
}

std::map<int64_t, double> PointsOf(const TraceReader& trace,
                                   pb::Series::Measure measure,
                                   uint32_t optimizer) {
  for (const pb::Series& series : trace.summary().series()) {
    if (series.measure() == measure && series.optimizer() == optimizer)
      return PointsOf(series);
  }
  return {};
}

const RunFinding* DivergenceBefore(const Run& run, const RunFinding& found) {
  if (found.finding.severity() != pb::INCIDENT ||
      !IsNumeric(found.finding.kind())) {
    return nullptr;
  }
  const int64_t step =
      std::max(found.finding.step(), found.finding.damage().step());
  const RunFinding* latest = nullptr;
  for (const RunFinding& other : run.findings) {
    if (other.finding.has_instability() && other.finding.step() <= step)
      latest = &other;
  }
  if (latest == nullptr) return nullptr;
  // The loss may have come back after the finding was saved.
  const pb::Instability& instability = latest->finding.instability();
  const double usual = instability.loss().before();
  const std::map<int64_t, double> losses =
      PointsOf(*latest->trace, pb::Series::LOSS, instability.optimizer());
  const auto after = losses.upper_bound(step);
  return after != losses.begin() &&
                 std::prev(after)->second > usual + std::abs(usual) / 2
             ? latest
             : nullptr;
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
    total.set_reruns(total.reruns() + summary.reruns());
    total.set_skipped_updates(total.skipped_updates() +
                              summary.skipped_updates());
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
        same->set_blinding(same->blinding() || gap.blinding());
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
