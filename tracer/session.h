// The hook and the front end report what the program does, and need not know
// whether it is traced at once (Tracer) or logged for later (Watcher).
#ifndef NANHOUND_TRACER_SESSION_H_
#define NANHOUND_TRACER_SESSION_H_

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>
#include <vector>

#include "absl/types/span.h"
#include "proto/trace.pb.h"
#include "tracer/damage/program_error.h"
#include "tracer/finding/trace_output.h"
#include "tracer/record/traced_call.h"
#include "tracer/tape/loss_value.h"
#include "tracer/update.h"

namespace nanhound {

class Tracer;

// Adam's running means of the squared gradients, just after its step.
struct SecondMoments {
  absl::Span<const at::Tensor> parameters;  // In parallel.
  absl::Span<const at::Tensor> moments;
  double correction = 1;  // They are this share of what they estimate.
};

// What is to be done with a call of a compiled graph. The values are those of
// the Python package.
enum class GraphMode {
  kUnseen = 0,
  kLogged = 1,
  // Its edges are checked. If they are not finite, it is run again op by op.
  kTraced = 2,
  kTooLarge = 3,  // The same, but there is no room to keep its inputs for that.
  kRerun = 4,     // As kTraced, whatever it costs.
  kSaved = 5,     // It runs op by op, in a step that is saved for `compare`.
};

struct InputsToKeep {
  int64_t bytes = 0;
  bool all_copied = false;  // As a CUDA graph's are, which takes long.
};

// One traced stretch of a process. Thread-safe. No method throws or fails the
// program: a fault inside is counted under coverage.
class Session {
 public:
  virtual ~Session() = default;

  // For all that does not depend on how ops are taken in.
  virtual Tracer& tracer() = 0;

  // Before and after an op that computes.
  virtual void Begin(TracedCall& call) = 0;
  virtual void End(TracedCall& call, Arguments results) = 0;
  // In place of End(), or for a call that was never begun.
  virtual void Fail(TracedCall& call, const std::string& message) = 0;
  // The op ran out of memory. True if memory was given back, and its generator
  // rewound, so that it is worth beginning again.
  virtual bool ReleaseForRetry(TracedCall& call) = 0;
  virtual void NoteAllocation(const OpContext& context, Arguments results) = 0;

  // Before a compiled graph, which `call` describes as an op. To open it later,
  // `kept` would have to stay alive.
  virtual GraphMode BeginGraph(TracedCall& call, InputsToKeep kept) = 0;
  // After one that was kLogged.
  virtual void EndGraph(absl::Span<const at::Tensor> /*results*/) {}
  virtual bool IsStepSaved() const { return false; }
  // After one that was kSaved: its `kernel` gave a tensor that is off by this
  // share from the `result` of its ops.
  virtual void NoteKernelError(const at::Tensor& /*result*/,
                               const std::string& /*kernel*/,
                               double /*error*/) {}

  // While the program captures a CUDA graph: the session that this one stands
  // in for. It takes ops though the tracer is paused.
  virtual std::shared_ptr<Session> PausedForCapture() const { return nullptr; }
  // The program is about to capture such a graph, or to replay one.
  virtual void NoteCapture() {}
  virtual void NoteReplay() {}
  // The tracer must know the ops so far, and see those that follow for a while.
  virtual void TraceFromHere() {}

  // A non-finite `tensor` is damage of `role.type`, unless it takes the place
  // of a `replaced` one that was non-finite too. With ESCAPE, the program is
  // reading it, whatever its dtype.
  virtual void Check(const OpContext& context, const at::Tensor& tensor,
                     Role role, const at::Tensor& replaced) = 0;
  // In place of Check(), for a loss that is one real float. If it is not null,
  // the result is filled by the end of the next ExpectUpdate().
  virtual LossValue CheckAndReadLoss(const OpContext& context,
                                     const at::Tensor& loss) {
    Check(context, loss, {pb::Damage::LOSS}, {});
    return nullptr;
  }
  // From now on, an op that makes `tensor` non-finite is such damage too.
  virtual void SetRole(const at::Tensor& tensor, Role role) = 0;
  // Always just before BeforeUpdate(). It queues the scans that that will wait
  // for, so that the host's other work can overlap them.
  virtual void ExpectUpdate(const Update& /*update*/) {}
  // It may wait for the device, so that an incident can be raised before the
  // weights change. True if the update is to be skipped.
  virtual bool BeforeUpdate(Update& update) = 0;
  // From then on, whether it has no use for the optimizer's ops that succeed.
  virtual bool IgnoresUpdate() const { return false; }
  // With the same parameters, whose tensors the optimizer may have replaced.
  virtual void AfterUpdate(absl::Span<const at::Tensor> parameters) = 0;
  // Just before BeforeUpdate(). Empty unless it has a log of the step so far.
  // See EncodeStep().
  virtual Draft EncodeLoggedStep(const Update& /*update*/,
                                 int64_t /*most_bytes*/) {
    return {};
  }
  virtual void EndStep() = 0;
  // Whether it wants nothing more of the program.
  virtual bool IsDone() const { return false; }

  // For the run's history. The last two are wanted only in a sampled step.
  virtual bool IsStepSampled() const { return false; }
  virtual void NoteNormBeforeClipping(const at::Tensor& /*norm*/) {}
  virtual void NoteModuleOutput(uint32_t /*module*/,
                                const at::Tensor& /*output*/) {}
  virtual void NoteSecondMoments(const SecondMoments& /*moments*/) {}

  // The storage is about to be resized, or has moved into shared memory.
  // With `for_good`, later ops do not hold it either.
  virtual void LetGo(const c10::Storage& storage, bool for_good) = 0;
  // The program wants its memory back.
  virtual void ReleaseMemory() = 0;
  // The program runs code whose work no op shows. `what` names it.
  virtual void NoteUnseenCode(const std::string& /*what*/) {}
  // The process only prepares data: it keeps little, and has no incidents.
  virtual void BecomeWorker() = 0;

  virtual void ReportException(ProgramError error) = 0;
  // Settles every verdict. See FindingBuilder::BeginTest.
  virtual void EndTest(bool failed) = 0;
  // Before Finish(), while the hook still reports to it.
  virtual void LookIntoFailures() {}
  // Settles every verdict and closes the trace. False if the device was lost,
  // and then the session must never be destroyed: freeing a tensor of a dead
  // context can abort the process.
  virtual bool Finish() = 0;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_SESSION_H_
