#include "tracer/instability/monitored_session.h"

#include <c10/core/GradMode.h>

#include <exception>

#include "tracer/record/window.h"
#include "tracer/watch/own_ops.h"
#include "tracer/watch/step_encoder.h"

namespace nanhound {
namespace {

bool TakesGraph(Arguments arguments) {
  return !arguments.empty() && arguments[0].isTensor() &&
         arguments[0].toTensor().defined() &&
         arguments[0].toTensor().requires_grad();
}

bool TakesData(Arguments arguments) {
  bool takes = false;
  for (const c10::IValue& argument : arguments) {
    ForEachTensor(argument, [&](const at::Tensor& tensor, int) {
      takes |= !tensor.requires_grad();
    });
  }
  return takes;
}

// Outside the model, a trainer also handles the batches of later steps, but not
// in ops that autograd records.
bool MayReadBatchOfPass(const TracedCall& call) {
  if (call.context.own.module == 0)
    return call.context.in_graph && TakesData(call.arguments);
  uint8_t& first_ops = ThisThread().first_ops;
  if (first_ops == 0) return false;
  --first_ops;
  return true;
}

}  // namespace

MonitoredSession::MonitoredSession(const pb::Options& options,
                                   std::shared_ptr<Session> inner)
    : inner_(std::move(inner)),
      tracer_(inner_->tracer()),
      most_step_bytes_(SliceBytes(options)),
      finder_(options, &tracer_) {}

void MonitoredSession::Guarded(absl::FunctionRef<void()> action) {
  const ThreadState& thread = ThisThread();
  if (off_ || thread.in_watcher || thread.in_tracer || tracer_.IsPaused())
    return;
  const Lock lock(mutex_);
  const OwnOps own;
  try {
    action();
  } catch (const std::exception& error) {
    tracer_.Miss(Gap::kHistory, error.what());
  }
  sampled_ = finder_.forward_meter() != nullptr;
}

void MonitoredSession::Begin(TracedCall& call) {
  IfCapturing([&](StepCapture& capture) { capture.Begin(call); });
  inner_->Begin(call);
}

void MonitoredSession::End(TracedCall& call, Arguments results) {
  IfCapturing([&](StepCapture& capture) { capture.End(call, results); });
  inner_->End(call, results);
  if (call.context.phase == pb::FORWARD &&
      (sampled_ || tracer_.has_batches() ||
       call.activity == Activity::kScalingLoss)) {
    MeasureOp(call, results);
  }
}

void MonitoredSession::MeasureOp(const TracedCall& call, Arguments results) {
  const bool has_batches = tracer_.has_batches();
  const bool may_read_batch = has_batches && MayReadBatchOfPass(call);
  const bool may_reduce = has_batches && SampleLosses::MayReduce(call.kind());
  const bool scales = call.activity == Activity::kScalingLoss;
  if (!sampled_ && !may_read_batch && !may_reduce && !scales) return;
  // Evaluation is no part of the step. A custom Function's forward is.
  const bool takes_graph = TakesGraph(call.arguments);
  if (ThisThread().graph ||
      !(c10::GradMode::is_enabled() ||
        (takes_graph && !call.arguments[0].toTensor().is_leaf()))) {
    return;
  }
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (scales && takes_graph && call.arguments[0].toTensor().numel() == 1) {
      loss_was_scaled_ = true;
      OpContext context = call.context;
      context.own.op = nullptr;
      return finder_.NoteLoss(context, call.arguments[0].toTensor());
    }
    SampleLosses& samples = finder_.sample_losses();
    if (may_read_batch && samples.LookForBatch(call.arguments, tracer_))
      ThisThread().first_ops = 0;
    if (may_reduce) samples.AfterOp(call, results, tracer_);
    if (ForwardMeter* meter = finder_.forward_meter())
      meter->AfterOp(call, results);
  });
}

bool MonitoredSession::ReleaseForRetry(TracedCall& call) {
  bool relieved = false;
  IfCapturing([&](StepCapture& capture) {
    relieved = capture.GiveUp("memory ran out");
  });
  // Only the inner session can rewind a generator.
  return inner_->ReleaseForRetry(call) ||
         (relieved && !call.kind().info.IsRandom(call.arguments));
}

void MonitoredSession::NoteAllocation(const OpContext& context,
                                      Arguments results) {
  IfCapturing(
      [&](StepCapture& capture) { capture.NoteAllocation(context, results); });
  inner_->NoteAllocation(context, results);
}

GraphMode MonitoredSession::BeginGraph(TracedCall& call, InputsToKeep kept) {
  IfCapturing([](StepCapture& capture) { capture.GiveUp(kHasCompiledGraph); });
  if (tracer_.has_batches() && call.context.in_graph) {
    Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      finder_.sample_losses().LookForBatch(call.arguments, tracer_);
    });
  }
  return inner_->BeginGraph(call, kept);
}

void MonitoredSession::Check(const OpContext& context, const at::Tensor& tensor,
                             Role role, const at::Tensor& replaced) {
  IfCapturing(
      [&](StepCapture& capture) { capture.Check(context, tensor, role); });
  LossValue value;
  if (role.type == pb::Damage::LOSS && IsReadable(tensor) &&
      tensor.numel() == 1) {
    value = inner_->CheckAndReadLoss(context, tensor);
  } else {
    inner_->Check(context, tensor, role, replaced);
  }
  if (role.type != pb::Damage::LOSS) return;
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!std::exchange(loss_was_scaled_, false))
      finder_.NoteLoss(context, tensor, std::move(value));
  });
}

void MonitoredSession::EndCapture(Draft step) {
  capturing_ = false;
  capture_.reset();
  finder_.Report(std::move(step));
}

bool MonitoredSession::BeforeUpdate(Update& update) {
  bool wants_step = false;
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    wants_step = finder_.BeforeUpdate(update) && unseen_code_.empty();
    if (!capture_) return;
    // It ends here, since the optimizer would overwrite too much to keep.
    capture_->AddGradients(update);
    const bool is_of_use =
        finder_.awaits_step() && update.guard != Update::Guard::kSkipped;
    EndCapture(is_of_use ? capture_->Encode(most_step_bytes_) : Draft());
  });
  if (wants_step) {
    Draft step = inner_->EncodeLoggedStep(update, most_step_bytes_);
    Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      if (!step.finding.slice().ops().empty())
        finder_.KeepStep(std::move(step));
    });
  }
  const bool skip = inner_->BeforeUpdate(update);
  // That may have given the norms. If not, it has waited for the device, which
  // can work them out while the host starts the optimizer.
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    finder_.MeasureUpdate(update);
  });
  return skip;
}

void MonitoredSession::AfterUpdate(absl::Span<const at::Tensor> parameters) {
  inner_->AfterUpdate(parameters);
  if (!sampled_) return;
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    finder_.update_meter().AfterUpdate();
  });
}

void MonitoredSession::EndStep() {
  ++steps_;
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (capture_) EndCapture({});
    finder_.BeginStep(steps_);
    if (!finder_.awaits_step()) return;
    capture_.emplace(&tracer_, kFrugalShare);
    if (!unseen_code_.empty()) capture_->NoteUnseenCode(unseen_code_);
    capturing_ = true;
  });
  inner_->EndStep();
}

void MonitoredSession::NoteModuleOutput(uint32_t module,
                                        const at::Tensor& output) {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (ForwardMeter* meter = finder_.forward_meter())
      meter->AfterModule(module, output);
  });
}

void MonitoredSession::NoteNormBeforeClipping(const at::Tensor& norm) {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    finder_.update_meter().NoteNormBeforeClipping(norm);
  });
}

void MonitoredSession::NoteSecondMoments(const SecondMoments& moments) {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    finder_.update_meter().NoteSecondMoments(moments);
  });
}

void MonitoredSession::LetGo(const c10::Storage& storage, bool for_good) {
  IfCapturing([&](StepCapture& capture) { capture.LetGo(storage); });
  inner_->LetGo(storage, for_good);
}

void MonitoredSession::GiveUpOnSavingSteps(const std::string& unseen_code) {
  // Not Guarded(): the note must outlast a pause, as during a graph's capture.
  if (ThisThread().in_watcher || ThisThread().in_tracer) return;
  const Lock lock(mutex_);
  const OwnOps own;
  unseen_code_ = unseen_code;
  if (capture_) capture_->NoteUnseenCode(unseen_code);
}

void MonitoredSession::NoteUnseenCode(const std::string& what) {
  GiveUpOnSavingSteps(what);
  inner_->NoteUnseenCode(what);
}

void MonitoredSession::BecomeWorker() {
  off_ = true;
  inner_->BecomeWorker();
}

void MonitoredSession::EndTest(bool failed) {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    EndCapture({});
    finder_.Flush();
  });
  inner_->EndTest(failed);
}

void MonitoredSession::LookIntoFailures() {
  inner_->LookIntoFailures();
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    EndCapture({});
    finder_.Flush();
  });
}

}  // namespace nanhound
