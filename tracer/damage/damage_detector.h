#ifndef NANHOUND_TRACER_DAMAGE_DAMAGE_DETECTOR_H_
#define NANHOUND_TRACER_DAMAGE_DAMAGE_DETECTOR_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "proto/options.pb.h"
#include "tracer/finding/finding_builder.h"
#include "tracer/finding/magnitude_history.h"
#include "tracer/provenance/birth_ops.h"
#include "tracer/provenance/taint_tracker.h"
#include "tracer/record/scan_queue.h"
#include "tracer/record/window.h"
#include "tracer/tape/storage_table.h"

namespace nanhound {

// Decides, as ops settle, which chains do damage and which deserve a warning.
// Guarded by the Tracer's lock. The pointees must outlive it.
class DamageDetector : public Window::Listener {
 public:
  DamageDetector(const pb::Options& options, StorageTable* storages,
                 const ScanQueue* verdicts, FindingBuilder* reporter,
                 MagnitudeHistory* history);

  void OnSettled(const Shared<Op>& op) override;
  bool HoldsSome() const override { return !birth_ops_.empty(); }
  bool ReleaseSome() override { return birth_ops_.ReleaseSome(); }
  void OnCrowdedOut(const Shared<Op>& op) override { birth_ops_.KeepIfLarge(op); }

  // The program is ending, and every op has settled.
  void Finish();

  const TaintTracker& tracker() const { return tracker_; }

 private:
  struct SkippedSteps {
    Chain chain;  // What has reached the gradients of this step.
    Shared<Value> gradient;
    int in_a_row = 0;     // Over births that a lower scale does not remove.
    uint64_t probes = 0;  // Over those that it does.
    int64_t first_probe = 0;
    int64_t last_probe = 0;
  };

  void JudgeCheck(const Op& check);
  void JudgeOutput(const Shared<Op>& op, size_t index);
  void JudgeRange(const Shared<Op>& op, size_t index);
  void JudgeSending(const Op& op);
  void NoteGradients(const Op& op);
  void JudgeSkippedStep(const Op& op);
  void Review();
  void OnHarmless(const BirthOps& evidence);
  void AddIgnored(pb::Finding* finding) const;
  void Save(FindingRequest found);

  const bool stop_at_first_;
  const bool fp16_range_;
  const bool save_every_op_;
  StorageTable* const storages_;
  const ScanQueue* const scans_;
  FindingBuilder* const findings_;
  MagnitudeHistory* const history_;
  BirthOpsStore birth_ops_;
  TaintTracker tracker_;
  int64_t step_ = 0;
  uint64_t ops_since_review_ = 0;
  bool saw_backward_ = false;
  SkippedSteps skipped_;
  // An incident only if the program ends without calling backward().
  std::optional<Report> nan_output_;
  absl::flat_hash_map<uint64_t, uint64_t> vanishings_;   // By site.
  absl::flat_hash_map<uint64_t, std::string> harmless_;  // The first few sites.
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_DAMAGE_DAMAGE_DETECTOR_H_
