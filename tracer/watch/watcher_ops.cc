// What a Watcher does for each op. Most ops take only End()'s short way.
#include <c10/core/GradMode.h>

#include <algorithm>
#include <utility>

#include "absl/algorithm/container.h"
#include "tracer/base/cpython.h"
#include "tracer/ops/rng_state.h"
#include "tracer/tape/tensor_facts.h"
#include "tracer/watch/watcher.h"

namespace nanhound {
namespace {

// A program with no optimizer never ends a step. A stretch of it that has this
// many ops is ended where the next can do without it.
constexpr uint64_t kOpsOfLongStretch = 16384;
// In a program that only infers, a short log is enough, and stays in the cache.
constexpr uint64_t kOpsOfInferenceStretch = 1024;
// The log is emptied wherever it reaches this, to bound the host's memory.
constexpr uint32_t kMaxLogEntries = 262144;

bool MakesGraph(const TracedCall& call) {
  if (call.kind().is_graph) return call.context.in_graph;
  return call.context.phase == pb::FORWARD && c10::GradMode::is_enabled() &&
         absl::c_any_of(call.arguments, [](const c10::IValue& argument) {
           return argument.isTensor() && argument.toTensor().defined() &&
                  argument.toTensor().requires_grad();
         });
}

bool IsOnGpu(Arguments arguments) {
  return absl::c_any_of(arguments, [](const c10::IValue& argument) {
    return argument.isTensor() && argument.toTensor().defined() &&
           argument.toTensor().is_cuda();
  });
}

}  // namespace

bool Watcher::Logs(const OpContext& context, const ThreadState& thread) const {
  if (context.phase == pb::BACKWARD) return true;
  // An optimizer overwrites too much for a copy of it to be kept.
  if (context.phase == pb::OPTIMIZER && updating_) return false;
  // What a thread that only loads data makes is an input of the step.
  return thread.trains || thread.makes_graphs || !ProcessRunsPython();
}

void Watcher::Begin(TracedCall& call) {
  const OpTraits& kind = call.kind();
  const bool plain =
      !kind.info.may_write() && !kind.spreads &&
      (kind.asserts == Asserts::kNever || kind.asserts == Asserts::kPerhaps) &&
      !kind.info.IsRandom(call.arguments);
  // Inference goes on in the same stretch as long as it is in a module.
  const bool may_end =
      stretch_may_end_ && (call.context.own.module == 0 || ends_in_module_);
  if (may_end || (!tracing_ && !plain)) {
    Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { Prepare(call); });
  }
  if (kind.examines) CheckExamined(call);
  if (tracing_ && !call.op) tracer_->Begin(call);
}

void Watcher::Prepare(TracedCall& call) {
  if (stretch_may_end_ && BeginsStretch(call)) {
    Judge();
    const bool follows = policy_.EndStep();
    if (!follows) {
      StartLogging();
    } else if (!tracing_) {
      StartTracing(Tracer::Stretch::kSuspect);
    }
    stretch_ = {.first_op = tracer_->ops()};
    stretch_may_end_ = false;
  }
  if (tracing_ || (updating_ && call.context.phase == pb::OPTIMIZER)) return;
  if (call.kind().asserts != Asserts::kNever && IsBoundToAssert(call)) {
    // Once the op has run, there is no device left for a rerun.
    tracer_->Discard(call);
    return CatchUpAndTrace();
  }
  if (!unseen_code_.empty()) return;
  if (call.kind().info.IsRandom(call.arguments)) {
    call.generator_state = GeneratorState(call.arguments);
  }
  // GradScaler is about to wait for the device, which is idle from then on.
  if (call.kind().unscales) CheckWrittenWeights();
  if (call.kind().info.may_write()) BeforeWrites(call);
  // Where a bad step must not reach the weights, the gradients themselves
  // count.
  if (call.kind().spreads && options_.keep_going() &&
      !options_.skip_bad_steps())
    early_check_.BeforeSpread(call.context);
}

inline bool Watcher::IsLong() const {
  return tracer_->ops() - stretch_.first_op >= (tracing_ || has_trained_
                                                    ? kOpsOfLongStretch
                                                    : kOpsOfInferenceStretch);
}

bool Watcher::BeginsStretch(const TracedCall& call) {
  if (log_.size() >= kMaxLogEntries) return true;
  if (updating_ || !Logs(call.context)) return false;
  const bool is_long = IsLong();
  // A training loop with no optimizer, at its next forward pass.
  if (stretch_.has_update ||
      (is_long && tracing_ && stretch_.has_backward && tracer_->step() == 0)) {
    return MakesGraph(call);
  }
  // Inference, as it leaves its outermost module.
  return is_long && !stretch_.has_graph && stretch_.was_in_module &&
         call.context.own.module == 0;
}

bool Watcher::IsBoundToAssert(TracedCall& call) {
  const Asserts asserts = call.kind().asserts;
  if (asserts == Asserts::kPerhaps || !IsOnGpu(call.arguments)) return false;
  const std::vector<at::Tensor> tensors = TensorsOf(call.arguments);
  if (asserts == Asserts::kOnIndices) {
    return tracer_->Guard(
        call, /*wait=*/absl::c_any_of(tensors, [&](const at::Tensor& in) {
          mutex_.AssumeHeld();
          return log_.IsFromFloat(in);
        }));
  }
  // An op that overwrites its first argument asserts on the others.
  const size_t unread =
      call.kind().info.AccessTo(0, call.arguments).reads ? 0 : 1;
  StepChecks inputs(&scanners_);
  Queue(inputs, call.context, absl::MakeSpan(tensors).subspan(unread), {});
  return !Wait(inputs).failed.empty();
}

bool Watcher::WritesParameter(const TracedCall& call) {
  bool writes = false;
  for (const at::Tensor& tensor : TensorsOf(call.arguments.slice(0, 1))) {
    const std::optional<Region> region = TracedRegionOf(tensor);
    if (!region) continue;
    // Asking for the role of each gradient would be slow.
    const StorageId id = log_.storages().Find(StorageOf(tensor));
    if (id != kNone && !log_.storages()[id].input && !tensor.requires_grad() &&
        !log_.storages()[id].overwritten) {
      continue;
    }
    Role role = RoleOf(StorageOf(tensor), region->extent);
    if (role.type == pb::Damage::NONE && tensor.requires_grad() &&
        tensor.is_leaf()) {
      role.type = pb::Damage::PARAMETER;
      tracer_->SetRole(tensor, role);
      log_.AddRole(tensor, role);
    }
    writes |= role.type == pb::Damage::PARAMETER;
  }
  return writes;
}

void Watcher::BeforeWrites(const TracedCall& call) {
  if (stretch_.has_backward && call.context.phase != pb::BACKWARD &&
      WritesParameter(call) && !stretch_.has_update) {
    // The weights may be too large to copy, so this is the last chance.
    Judge();
    stretch_.has_update = stretch_may_end_ = true;
    if (tracing_) return;
  }
  log_.BeforeWrites(call);
}

void Watcher::End(TracedCall& call, Arguments results) {
  const bool traced = call.op && !call.op->guard_only;
  if (call.op) tracer_->End(call, results);
  if (updating_ && call.context.phase == pb::OPTIMIZER) return;
  ThreadState& thread = ThisThread();
  Locked(thread, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const bool is_known =
        thread.makes_graphs && stretch_.has_graph && !stretch_.after_backward;
    if (!is_known && MakesGraph(call)) {
      thread.makes_graphs = stretch_.has_graph = true;
      stretch_.after_backward = false;
    }
    const bool logs = Logs(call.context, thread);
    if (logs) Follow(call);
    if (tracing_ || !unseen_code_.empty()) return;
    if (!logs || traced) return log_.LeaveOut(call);
    const absl::Span<const TensorUse> arguments = log_.AddOp(call, results);
    if (!call.kind().info.may_write()) return;
    for (const TensorUse& argument : arguments) {
      if (!argument.written) continue;
      // What the step made itself can be a weight only if the step built it.
      const LoggedStorage& storage = log_.storages()[argument.storage];
      if (storage.input || storage.overwritten || stretch_.has_update) {
        stretch_.written.push_back(argument.storage);
      }
    }
  });
}

GraphMode Watcher::BeginGraph(TracedCall& call, InputsToKeep kept) {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (unseen_code_.empty() && !updating_ &&
        (kept.all_copied ||
         kept.bytes >
             log_.storages().BudgetOn(call.arguments.back().toDevice()))) {
      has_dear_graph_ = true;
      if (tracing_) StartLogging();
    }
    Prepare(call);
    graph_thread_ = &ThisThread();
  });
  const bool traced = tracing_;
  End(call, {});
  return traced ? tracer_->BeginGraph(call, kept) : GraphMode::kLogged;
}

void Watcher::EndGraph(absl::Span<const at::Tensor> results) {
  Locked(ThisThread(), [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (std::exchange(graph_thread_, nullptr) == &ThisThread() && !updating_)
      log_.AddGraphResults(results);
  });
}

inline void Watcher::Follow(const TracedCall& call) {
  stretch_.has_backward |= call.context.phase == pb::BACKWARD;
  stretch_.after_backward |= call.context.phase == pb::BACKWARD;
  has_trained_ |= stretch_.has_backward;
  stretch_.scales_loss |= call.activity == Activity::kScalingLoss;
  stretch_.was_in_module = call.context.own.module != 0;
  const bool is_long = IsLong();
  ends_in_module_.store(stretch_.has_backward || log_.size() >= kMaxLogEntries,
                        std::memory_order_relaxed);
  stretch_may_end_.store(stretch_.has_update || log_.size() >= kMaxLogEntries ||
                             (is_long && (!stretch_.has_graph ||
                                          (tracing_ && stretch_.has_backward))),
                         std::memory_order_relaxed);
}

void Watcher::Fail(TracedCall& call, const std::string& message) {
  bool logged = false;
  if (!tracing_ && Logs(call.context)) {
    Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      logged = unseen_code_.empty() && log_.AddFailedOp(call, message);
    });
  }
  if (logged) return tracer_->Discard(call);
  // The tracer has not followed the op's tensors.
  if (!tracing_ && !call.op) call.arguments = {};
  tracer_->Fail(call, message);
}

bool Watcher::ReleaseForRetry(TracedCall& call) {
  bool relieved = false;
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    relieved = log_.storages().Shrink(0);
  });
  if (tracer_->ReleaseForRetry(call)) return true;
  if (relieved && call.generator_state.defined()) {
    RewindGenerator(call.arguments, call.generator_state);
  }
  return relieved;
}

void Watcher::NoteAllocation(const OpContext& context, Arguments results) {
  if (tracing_) return tracer_->NoteAllocation(context, results);
  if (!Logs(context)) return;
  Locked(ThisThread(), [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (unseen_code_.empty()) log_.AddAllocation(context, results);
  });
}

}  // namespace nanhound
