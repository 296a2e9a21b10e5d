// What a Watcher does around an optimizer's step.
#include <algorithm>
#include <utility>

#include "absl/algorithm/container.h"
#include "tracer/tape/tensor_facts.h"
#include "tracer/watch/step_encoder.h"
#include "tracer/watch/unexplained.h"
#include "tracer/watch/watcher.h"

namespace nanhound {
namespace {

// An optimizer overwrites its parameters, and about two states for each.
constexpr int64_t kOverwrittenPerParameterByte = 4;

}  // namespace

void Watcher::ExpectUpdate(const Update& update) {
  if (tracer_->IsPaused()) return;
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    OpContext context = update.context;
    context.phase = pb::OPTIMIZER;
    const bool unguarded = update.guard == Update::Guard::kNone;
    early_verdict_ = early_check_.VerdictOn(update.gradients);
    if (!early_verdict_) {
      Queue(checks_, context, update.gradients,
            {unguarded ? pb::Damage::PARAMETER : pb::Damage::NONE, 0,
             /*gradient=*/true});
    }
    Queue(checks_, context, update.other_gradients, {});
    checks_.WaitForLosses();
  });
}

bool Watcher::BeforeUpdate(Update& update) {
  if (tracer_->IsPaused()) return false;
  bool skip = false;
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    double largest_gradient = Judge(&update);
    if (early_verdict_) {
      largest_gradient = early_verdict_->largest_gradient;
      update.gradient_norms = std::move(early_verdict_->gradient_norms);
    }
    if (tracer_->ended() || update.guard == Update::Guard::kSkipped) return;
    skip = options_.skip_bad_steps() && policy_.bad_step();

    update_ = {update.context};
    update_->context.phase = pb::OPTIMIZER;
    update_->context.step = tracer_->step();
    // Of a table with a sparse gradient, only a few rows change.
    for (const at::Tensor& gradient : update.gradients) {
      update_->changes.push_back(!gradient.is_sparse());
    }
    const bool careful = !skip && !policy_.failed() &&
                         !policy_.weights_spoilt() &&
                         NeedsTracing(update, largest_gradient);
    if ((update.first || update.odd) && !policy_.weights_spoilt()) {
      NoteNonFiniteWeights(update.parameters);
    }
    if (tracing_) {
      tracer_->BeforeUpdate(update);
    } else if (careful) {
      update_->traced_alone = true;
      StartTracing(Tracer::Stretch::kRoutine);
    } else {
      // The next optimizer's gradients have been checked too.
      StartLogging();
    }
    updating_ = true;
  });
  return skip;
}

Draft Watcher::EncodeLoggedStep(const Update& update, int64_t most_bytes) {
  Draft draft;
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (tracing_ || !unseen_code_.empty()) return;
    for (const at::Tensor& gradient : update.gradients)
      log_.AddCheck({}, gradient, {.gradient = true}, {});
    // The inputs may have been written on any stream.
    tracer_->CheckGpu();
    draft = EncodeStep(log_, *this, most_bytes);
  });
  return draft;
}

bool Watcher::NeedsTracing(const Update& update, double largest_gradient) {
  if (CouldMakeFault(update, largest_gradient)) return true;
  if (update.guard != Update::Guard::kUnknown) return false;
  // Nothing is known of another optimizer, but tracing a large one is too dear.
  const int64_t bytes = BytesOfParameters(update);
  return bytes > 0 &&
         bytes * kOverwrittenPerParameterByte <=
             log_.storages().BudgetOn(update.parameters.front().device());
}

void Watcher::NameByStorage(FailedCheck& check) {
  if (const c10::Storage storage{check.storage.lock()}) {
    const Role role = RoleOf(storage, check.extent);
    if (role.type != pb::Damage::NONE) check.role = role;
  }
}

void Watcher::QueueChanging(StepChecks& checks,
                            absl::Span<const at::Tensor> parameters) {
  const std::vector<bool>& changes = update_->changes;
  std::vector<at::Tensor> some;
  if (absl::c_linear_search(changes, false)) {
    for (size_t i = 0; i < std::min(parameters.size(), changes.size()); ++i) {
      if (changes[i]) some.push_back(parameters[i]);
    }
    parameters = some;
  }
  Queue(checks, update_->context, parameters, {pb::Damage::PARAMETER});
}

// Such as a table of transitions with -inf for the forbidden ones.
void Watcher::NoteNonFiniteWeights(absl::Span<const at::Tensor> parameters) {
  StepChecks before(&scanners_);
  QueueChanging(before, parameters);
  for (FailedCheck& check : Wait(before).failed) {
    NameByStorage(check);
    policy_.NoteHarmless(check);
  }
}

void Watcher::AfterUpdate(absl::Span<const at::Tensor> parameters) {
  const bool paused = tracer_->IsPaused();
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (update_ && !paused) {
      if (tracing_) tracer_->AfterUpdate(parameters);
      if (update_->traced_alone) StartLogging();
      QueueChanging(weight_checks_, parameters);
      weights_unjudged_ |=
          !parameters.empty() && absl::c_linear_search(update_->changes, true);
    }
    update_.reset();
    updating_ = false;
  });
}

void Watcher::JudgeWeights() {
  if (!std::exchange(weights_unjudged_, false)) return;
  std::vector<FailedCheck> failed = Wait(weight_checks_).failed;
  for (FailedCheck& check : failed) NameByStorage(check);
  const auto spoilt = absl::c_find_if(failed, [&](const FailedCheck& check) {
    mutex_.AssumeHeld();
    return !policy_.IsHarmless(check);
  });
  if (spoilt != failed.end() && tracing_) tracer_->Drain();
  const uint64_t damage_count = tracer_->damage_count();
  const bool explained =
      std::exchange(damage_before_update_, damage_count) != damage_count;
  if (spoilt != failed.end() && !explained && !policy_.weights_spoilt()) {
    const RerunResult none{.flaw =
                               "the weights changed in the optimizer's step, "
                               "and no copy of them was kept"};
    ReportUnexplained(*spoilt, spoilt->context.step, log_, none, tracer_.get());
  }
  policy_.NoteWeights(spoilt != failed.end());
}

}  // namespace nanhound
