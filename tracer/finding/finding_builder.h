// Once damage is found, all that explains it must be taken from the tape at
// once, before the program overwrites it: the origin, the chain and the slice.
#ifndef NANHOUND_TRACER_FINDING_FINDING_BUILDER_H_
#define NANHOUND_TRACER_FINDING_FINDING_BUILDER_H_

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "proto/options.pb.h"
#include "tracer/base/coverage.h"
#include "tracer/finding/batch_rows.h"
#include "tracer/finding/origin_facts.h"
#include "tracer/finding/trace_output.h"

namespace nanhound {

// A finding that is ready to be saved, and its origin's site.
struct Report {
  Draft draft;
  uint64_t site = 0;
};

// The most tensor bytes to save for one finding.
int64_t SliceBytes(const pb::Options& options);

// Turns requests into findings, and saves one per site. Guarded by the Tracer's
// lock. The pointees must outlive it.
class FindingBuilder {
 public:
  FindingBuilder(const pb::Options& options, TraceOutput* output,
                 Coverage* coverage);

  int64_t slice_bytes() const { return slice_bytes_; }

  // True if no new finding is wanted, as when the site has one of this severity
  // already. That one's count then goes up.
  bool CountRepeat(pb::Severity severity, uint64_t site, int64_t step);
  // Counts damage that was not looked into as a repeat of the last incident.
  void RepeatLastIncident(int64_t step);
  // Slow, and waits for the device.
  Report Prepare(FindingRequest found);
  void Save(Report report);

  Batches& batches() { return batches_; }
  // `steps` is what to add to the tracer's count, if that is known.
  void NoteResume(std::optional<int64_t> steps);
  // A test may make a NaN on purpose. So its findings wait for its end, and are
  // saved only if it failed. From the first test on, no incident is raised.
  void BeginTest(std::string name);
  void EndTest(bool failed);

  // Called for each finding, to list the harmless values that were seen.
  std::function<void(pb::Finding*)> add_ignored;

  // The ops that have settled and are still held. Set it before any finding.
  const std::deque<Shared<Op>>* tape = nullptr;

  // The message of an incident that has not been raised yet.
  std::optional<std::string> TakeIncident();
  bool has_incident_to_raise() const { return to_raise_.has_value(); }
  uint32_t findings() const { return findings_; }
  bool saved_incident() const { return last_incident_site_.has_value(); }
  // It rises whenever an incident is saved or repeats.
  uint64_t damage_count() const { return damage_count_; }
  bool IsOrigin(uint64_t site) const;
  bool HasIncidentAt(uint64_t site) const;
  int64_t last_incident_step() const { return last_incident_step_; }  // Or -1.
  void AddRepeats(pb::Summary* summary) const;

 private:
  // Null if tensors may be saved.
  const char* WhyNoTensors(pb::Severity severity) const;
  void AddSlice(FindingRequest& found, Draft* draft);
  void AddInputsOfLaunch(const FindingRequest& found, Draft* draft);
  bool IsHeld(pb::Severity severity, uint64_t site) const;

  const bool keep_going_;
  const bool save_tensors_;
  const bool whole_step_;
  const int64_t slice_bytes_;
  TraceOutput* const output_;
  Coverage* const coverage_;
  std::map<std::pair<pb::Severity, uint64_t>, pb::Summary::Repeats> saved_;
  uint32_t findings_ = 0;
  std::optional<uint64_t> last_incident_site_;
  uint64_t damage_count_ = 0;
  int64_t last_incident_step_ = -1;
  std::optional<std::string> to_raise_;
  Batches batches_;
  pb::Finding circumstances_;  // The fields that every finding gets.
  bool runs_tests_ = false;
  std::vector<Report> held_;  // Those of the current test.
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_FINDING_FINDING_BUILDER_H_
