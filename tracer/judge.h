#ifndef NANHOUND_TRACER_JUDGE_H_
#define NANHOUND_TRACER_JUDGE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "proto/options.pb.h"
#include "tracer/evidence.h"
#include "tracer/history.h"
#include "tracer/reporter.h"
#include "tracer/storage_table.h"
#include "tracer/tracker.h"
#include "tracer/verdicts.h"
#include "tracer/window.h"

namespace nanhound {

// Decides, as ops settle, which chains do damage and which deserve a warning.
// Guarded by the Tracer's lock. The pointees must outlive it.
class Judge : public Window::Listener {
 public:
  Judge(const pb::Options& options, StorageTable* storages,
        const Verdicts* verdicts, Reporter* reporter, History* history);

  void OnSettled(const Shared<Op>& op) override;
  bool HoldsSome() const override { return !locker_.empty(); }
  bool ReleaseSome() override { return locker_.ReleaseOne(); }

  // The program is ending, and every op has settled.
  void Finish();

  const Tracker& tracker() const { return tracker_; }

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
  void OnHarmless(const Evidence& evidence);
  void AddIgnored(pb::Finding* finding) const;
  void Save(Case found);

  const bool stop_at_first_;
  const bool fp16_range_;
  const bool save_every_op_;
  StorageTable* const storages_;
  const Verdicts* const verdicts_;
  Reporter* const reporter_;
  History* const history_;
  EvidenceLocker locker_;
  Tracker tracker_;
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

#endif  // NANHOUND_TRACER_JUDGE_H_
