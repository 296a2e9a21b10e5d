// Joins the parts of this folder: it fills the history, follows each
// optimizer's loss, and saves a finding for each instability. Its methods throw
// what torch's ops throw. Not thread-safe.
#ifndef NANHOUND_TRACER_INSTABILITY_INSTABILITY_FINDER_H_
#define NANHOUND_TRACER_INSTABILITY_INSTABILITY_FINDER_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <list>
#include <optional>
#include <set>
#include <vector>

#include "absl/status/status.h"
#include "proto/options.pb.h"
#include "tracer/instability/explanation.h"
#include "tracer/instability/forward_meter.h"
#include "tracer/instability/history.h"
#include "tracer/instability/loss_course.h"
#include "tracer/instability/readings.h"
#include "tracer/instability/sample_losses.h"
#include "tracer/instability/sample_schedule.h"
#include "tracer/instability/update_meter.h"
#include "tracer/tape/loss_value.h"
#include "tracer/tracer.h"

namespace nanhound {

class InstabilityFinder {
 public:
  // The pointee must outlive it.
  InstabilityFinder(const pb::Options& options, Tracer* tracer);

  // Null unless the step is sampled.
  ForwardMeter* forward_meter() { return forward_ ? &*forward_ : nullptr; }
  UpdateMeter& update_meter() { return update_meter_; }
  SampleLosses& sample_losses() { return sample_losses_; }

  // As a backward pass begins. With no `value`, it reads the loss itself.
  void NoteLoss(const OpContext& context, const at::Tensor& loss,
                LossValue value = nullptr);
  // Waits for the forward pass. True if the loss has just jumped, so that this
  // step is worth giving to KeepStep().
  bool BeforeUpdate(const Update& update);
  void KeepStep(Draft step);
  // After those, and still before the weights change.
  void MeasureUpdate(const Update& update);
  void BeginStep(int64_t step);

  // A finding waits for a step. Report() saves it, with or without one.
  bool awaits_step() const { return !unsaved_.empty(); }
  void Report(Draft step);

  // Reports what is still open, and forgets the losses' courses.
  void Flush();

 private:
  // The losses that one optimizer lowers.
  struct Objective {
    uint64_t id = 0;
    std::optional<
        c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>>
        first_parameter;
    LossFacts facts;
    int64_t last_step = -1;
    LossCourse course;
    SampleLosses last_pass;
    Culprits culprits;  // Of the last jump, like the next.
    std::optional<Draft> step;
  };
  struct Pass {
    OpContext context;
    LossValue loss;
    SampleLosses samples;
  };

  void Wait();
  Objective& ObjectiveOf(const Update& update);
  bool Follow(Objective& objective, absl::Span<const Pass> passes);
  void Judge(Objective& objective, const std::optional<Departure>& departure);
  void Save(Draft draft, Draft step);
  std::vector<std::string> ModulesOf(const Update& update) const;

  Tracer* const tracer_;
  int64_t step_ = 0;
  History history_;
  Readings readings_;
  SampleSchedule schedule_;
  std::optional<ForwardMeter> forward_;
  UpdateMeter update_meter_;
  SampleLosses sample_losses_;
  std::vector<Pass> passes_;         // Since the last update.
  std::list<Objective> objectives_;  // The one that stepped last is first.
  uint32_t objectives_seen_ = 0;
  std::vector<Draft> unsaved_;
  std::set<uint64_t> events_;
  int steps_to_keep_;
  int jumps_to_keep_;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_INSTABILITY_INSTABILITY_FINDER_H_
