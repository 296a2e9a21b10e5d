#include "proto/run/merge.h"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <string>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "proto/base/text.h"
#include "proto/names.h"

namespace nanhound {
namespace {

struct Entry : RunFinding {
  int rank() const { return trace->header().rank(); }
  bool is_incident() const { return finding.severity() == pb::INCIDENT; }
  bool is_sent() const { return finding.severity() == pb::SENT; }
  bool is_received() const { return is_incident() && finding.received(); }

  int64_t last_step = 0;
  bool folded = false;  // Into another entry.
  int tier = 0;         // Lower tiers are listed first.
};

// Earliest first.
std::vector<Entry> Collect(
    const std::vector<std::unique_ptr<TraceReader>>& traces) {
  std::vector<Entry> entries;
  for (const auto& trace : traces) {
    absl::flat_hash_map<uint32_t, const pb::Summary::Repeats*> repeats;
    for (const pb::Summary::Repeats& repeat : trace->summary().repeats()) {
      repeats[repeat.finding()] = &repeat;
    }
    for (const pb::Finding& finding : trace->findings()) {
      Entry& entry = entries.emplace_back();
      entry.trace = trace.get();
      entry.finding = finding;
      entry.last_step = finding.step();
      if (const auto it = repeats.find(finding.id()); it != repeats.end()) {
        entry.count = std::max<uint64_t>(it->second->count(), 1);
        entry.last_step = std::max(entry.last_step, it->second->last_step());
      }
    }
  }
  std::stable_sort(entries.begin(), entries.end(),
                   [](const Entry& a, const Entry& b) {
                     return std::pair(a.finding.step(), a.finding.time_ns()) <
                            std::pair(b.finding.step(), b.finding.time_ns());
                   });
  return entries;
}

// Possible origins, each at the first and the last step at which it happened.
class Timeline {
 public:
  template <typename Predicate>
  Timeline(std::vector<Entry>& entries, Predicate include) {
    for (Entry& entry : entries) {
      if (!include(entry)) continue;
      events_.push_back({entry.finding.step(), &entry});
      events_.push_back({entry.last_step, &entry});
    }
    // A lookup takes the last event of a step, so a step's earliest entry is
    // sorted last.
    std::sort(events_.begin(), events_.end(),
              [](const Event& a, const Event& b) {
                return std::tie(a.step, b.entry) < std::tie(b.step, a.entry);
              });
    for (size_t i = 1; i < events_.size(); ++i) {
      const Event& before = events_[i - 1];
      events_[i].other_rank = before.entry->rank() != events_[i].entry->rank()
                                  ? before.entry
                                  : before.other_rank;
    }
  }

  // The closest at or before `step` on a rank other than `rank`, or null.
  Entry* ClosestElsewhere(int64_t step, int rank) const {
    const auto after = std::partition_point(
        events_.begin(), events_.end(),
        [&](const Event& event) { return event.step <= step; });
    if (after == events_.begin()) return nullptr;
    const Event& event = *(after - 1);
    return event.entry->rank() != rank ? event.entry : event.other_rank;
  }

 private:
  struct Event {
    int64_t step = 0;
    Entry* entry = nullptr;
    Entry* other_rank = nullptr;  // The closest earlier event of another rank.
  };

  std::vector<Event> events_;
};

int64_t DamageStep(const Entry& entry) {
  return std::max(entry.finding.step(), entry.finding.damage().step());
}

void FoldReceived(std::vector<Entry>& entries) {
  const Timeline incidents(entries, [](const Entry& entry) {
    return entry.is_incident() && !entry.finding.received() &&
           IsNumeric(entry.finding.kind());
  });
  const Timeline sent(entries, [](const Entry& entry) {
    return entry.is_sent() && !entry.finding.received();
  });
  // For each sender, the earliest damage that it did to another rank.
  absl::flat_hash_map<const TraceReader*, int64_t> damage_sent;
  for (Entry& receiver : entries) {
    if (!receiver.is_received()) continue;
    const int64_t step = DamageStep(receiver);
    const int rank = receiver.rank();
    Entry* origin = incidents.ClosestElsewhere(step, rank);
    if (origin == nullptr) origin = sent.ClosestElsewhere(step, rank);
    if (origin == nullptr) {
      // Ranks need not count steps alike.
      origin =
          incidents.ClosestElsewhere(std::numeric_limits<int64_t>::max(), rank);
    }
    if (origin == nullptr) continue;
    if (origin->is_sent()) {
      origin->finding.set_severity(pb::INCIDENT);
      *origin->finding.mutable_damage() = receiver.finding.damage();
      if (receiver.finding.has_failure()) {
        *origin->finding.mutable_failure() = receiver.finding.failure();
      }
      damage_sent.try_emplace(origin->trace, step);
    }
    origin->receiving_ranks.push_back(rank);
    receiver.folded = true;
  }
  // An all-reduce hands the sender its own fault back, in the same step.
  for (Entry& entry : entries) {
    const auto it = damage_sent.find(entry.trace);
    entry.folded |= entry.is_received() && it != damage_sent.end() &&
                    it->second == DamageStep(entry);
  }
}

std::string WorkerNote(const Entry& sent) {
  const pb::Site& site = sent.finding.site();
  const std::string place =
      Place(site.source().file().empty() ? site.frame() : site.source());
  return absl::StrCat("The likely source is ", Printable(site.op()),
                      place.empty() ? "" : " at ", place, ", in process ",
                      sent.trace->header().pid(),
                      ", such as a DataLoader worker.");
}

// The processes of one rank on one host, which may share memory.
using Family = std::pair<absl::string_view, int>;

Family FamilyOf(const Entry& entry) {
  return {entry.trace->header().host(), entry.rank()};
}

void NoteWorkerSources(std::vector<Entry>& entries) {
  const auto pid = [](const Entry* entry) {
    return entry->trace->header().pid();
  };
  // The source must be another process than the one with the bad input. Keeping
  // two senders with different pids ensures that one of them is.
  absl::flat_hash_map<Family, std::vector<const Entry*>> senders;
  for (const Entry& entry : entries) {
    if (!entry.is_sent()) continue;
    std::vector<const Entry*>& kept = senders[FamilyOf(entry)];
    if (kept.empty() || (kept.size() == 1 && pid(kept[0]) != pid(&entry))) {
      kept.push_back(&entry);
    }
  }
  for (Entry& entry : entries) {
    if (!entry.is_incident() || entry.finding.received() ||
        entry.finding.kind() != pb::KIND_BAD_INPUT) {
      continue;
    }
    for (const Entry* sender : senders[FamilyOf(entry)]) {
      if (pid(sender) == pid(&entry)) continue;
      entry.finding.add_notes(WorkerNote(*sender));
      break;
    }
  }
}

// The ranks share their weights, so all of them see one instability. The rank
// whose batch did it stands for the others; else the earliest does.
void FoldInstabilities(std::vector<Entry>& entries) {
  constexpr int64_t kStepsApart = 20;
  std::vector<Entry*> kept;
  for (Entry& entry : entries) {
    if (!entry.finding.has_instability()) continue;
    Entry* last = kept.empty() ? nullptr : kept.back();
    if (last == nullptr || last->rank() == entry.rank() ||
        entry.finding.step() - kStepsApart > last->finding.step() ||
        (last->finding.instability().by_batch() &&
         entry.finding.instability().by_batch())) {
      kept.push_back(&entry);
    } else if (entry.finding.instability().by_batch()) {
      last->folded = true;
      kept.back() = &entry;
    } else {
      entry.folded = true;
    }
  }
}

bool IsFault(const Entry& entry) {
  return entry.is_incident() &&
         (IsNumeric(entry.finding.kind()) ||
          entry.finding.damage().type() == pb::Damage::DEVICE_ASSERT);
}

bool SaysPeerLeft(const pb::Failure& failure) {
  return absl::StrContains(failure.message(), "Connection closed by peer") ||
         absl::StrContains(failure.message(), "Connection reset by peer") ||
         absl::StrContains(failure.message(), "remote process exited");
}

// When a rank stops, its peers fail in their next collective, perhaps with a
// lower step count. Those errors must not come first. Nor must a bad input that
// another process may have computed, as in a model in shared memory.
void AssignTiers(std::vector<Entry>& entries) {
  absl::flat_hash_set<int> faulty_ranks;
  absl::flat_hash_map<Family, const TraceReader*> computed_by;
  for (const Entry& entry : entries) {
    if (!IsFault(entry)) continue;
    faulty_ranks.insert(entry.rank());
    if (entry.finding.kind() != pb::KIND_BAD_INPUT &&
        IsNumeric(entry.finding.kind())) {
      computed_by.try_emplace(FamilyOf(entry), entry.trace);
    }
  }
  for (Entry& entry : entries) {
    const bool peer_faulted =
        faulty_ranks.size() > faulty_ranks.count(entry.rank());
    const auto computed = computed_by.find(FamilyOf(entry));
    const bool handed_over = entry.finding.kind() == pb::KIND_BAD_INPUT &&
                             computed != computed_by.end() &&
                             computed->second != entry.trace;
    if (!entry.is_incident()) {
      entry.tier = 2;
    } else if (handed_over ||
               (!IsFault(entry) &&
                (peer_faulted || SaysPeerLeft(entry.finding.failure())))) {
      entry.tier = 1;
    }
  }
}

}  // namespace

std::vector<RunFinding> MergeFindings(
    const std::vector<std::unique_ptr<TraceReader>>& traces) {
  std::vector<Entry> entries = Collect(traces);
  FoldReceived(entries);
  FoldInstabilities(entries);
  NoteWorkerSources(entries);
  std::erase_if(entries, [](const Entry& entry) {
    return entry.folded || entry.is_sent();
  });
  AssignTiers(entries);
  std::stable_sort(
      entries.begin(), entries.end(),
      [](const Entry& a, const Entry& b) { return a.tier < b.tier; });

  std::vector<RunFinding> findings;
  findings.reserve(entries.size());
  for (RunFinding& finding : entries) {
    std::vector<int>& ranks = finding.receiving_ranks;
    std::sort(ranks.begin(), ranks.end());
    ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
    findings.push_back(std::move(finding));
  }
  return findings;
}

}  // namespace nanhound
