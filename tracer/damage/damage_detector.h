// Healthy programs are full of NaNs and infinities: masks, guarded branches,
// GradScaler's probing. One is reported only when it does damage, and the rules
// for what is damage are here.
//
// To add a kind of damage: give it a pb::Damage::Type in proto/trace.proto, and
// have OnSettled() call a rule that passes a FindingRequest to Save(). A rule
// with state of its own gets a file, as escapes.h has. The wording is in
// tools/cli/report/headline.cc. Errors that end the program are not seen
// here, but in failure_analyzer.h.
#ifndef NANHOUND_TRACER_DAMAGE_DAMAGE_DETECTOR_H_
#define NANHOUND_TRACER_DAMAGE_DAMAGE_DETECTOR_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "proto/options.pb.h"
#include "tracer/damage/bad_gradients.h"
#include "tracer/damage/escapes.h"
#include "tracer/damage/nan_outputs.h"
#include "tracer/finding/finding_builder.h"
#include "tracer/finding/magnitude_history.h"
#include "tracer/provenance/birth_ops.h"
#include "tracer/provenance/step_ops.h"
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
                 const ScanQueue* scans, FindingBuilder* findings,
                 MagnitudeHistory* history);

  void OnSettled(const Shared<Op>& op) override;
  bool HoldsSome() const override { return !birth_ops_.empty(); }
  bool ReleaseSome() override {
    return ReleaseSpare() || birth_ops_.ReleaseSome() || step_ops_.Clear();
  }
  bool ReleaseSpare() override { return step_ops_.DropComputed(); }
  void OnEvicted(const Shared<Op>& op) override {
    if (whole_step_) step_ops_.Keep(op);
  }
  void OnCrowdedOut(const Shared<Op>& op) override {
    birth_ops_.KeepIfLarge(op);
  }

  // Whether an optimizer that may guard itself was last given a gradient that
  // is not finite. Each op that writes a parameter must then be passed to
  // BeforeParameterWrite(), once all before it have settled.
  bool gradients_spoilt() const { return spoilt_gradient_.chain != nullptr; }
  void BeforeParameterWrite(const Op& op);

  // Every op has settled, and those that come next will not be seen.
  void CloseBirths();
  // Those ops have included a backward pass with finite gradients.
  void NoteGoodGradients() { gradients_.ForgetLostRounds(); }
  // The calls before a CUDA graph's capture often get dummy inputs.
  void ExcuseWarmUp() { nan_outputs_.ForgetIfUnused(); }
  // The program or a test is ending, and every op has settled.
  void Finish();

  const TaintTracker& tracker() const { return tracker_; }
  const Escapes& escapes() const { return escapes_; }

 private:
  // A loss or a module's output, which the front end asked to have checked.
  void OnCheck(const Op& check);
  void OnGradients(const Op& check);
  // The weights after an optimizer's step that was given a bad gradient.
  void OnRewritten(const Op& check);
  // A parameter, a buffer or an optimizer's state may have been spoilt.
  void OnNonFiniteOutput(const Shared<Op>& op, size_t index);
  void WarnOfRange(const Shared<Op>& op, size_t index);
  void OnSend(const Op& op);
  void Review();
  // Warns if an overflow turned into a finite result.
  void OnHarmless(const BirthOps& ops);
  void AddIgnored(pb::Finding* finding) const;
  void Save(FindingRequest found);
  // A warning waits until the step ends, since an incident may take its place.
  void SaveOrDefer(FindingRequest found);
  void SaveDeferred();

  const bool stop_at_first_;
  const bool fp16_range_;
  const bool save_every_op_;
  const bool whole_step_;
  StorageTable* const storages_;
  const ScanQueue* const scans_;
  FindingBuilder* const findings_;
  MagnitudeHistory* const history_;
  BirthOpsStore birth_ops_;
  StepOps step_ops_;
  TaintTracker tracker_;
  int64_t step_ = 0;
  uint64_t ops_since_review_ = 0;
  bool saw_backward_ = false;
  ValueOnChain spoilt_gradient_;
  BadGradients gradients_;
  Escapes escapes_;
  std::map<uint64_t, FindingRequest> deferred_;  // By the serial of the birth.
  // An incident only if the program ends without calling backward(). Otherwise
  // a warning, if the program has read it.
  NanOutputs nan_outputs_;
  absl::flat_hash_map<uint64_t, uint64_t> vanishings_;   // By site.
  absl::flat_hash_map<uint64_t, std::string> harmless_;  // The first few sites.
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_DAMAGE_DAMAGE_DETECTOR_H_
