#include "tracer/tracer.h"

#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <exception>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "tracer/base/cpython.h"
#include "tracer/ops/rng_state.h"
#include "tracer/site/launch_log.h"
#include "tracer/site/site_table.h"
#include "tracer/site/thread_state.h"
#include "tracer/tape/scan_item.h"
#include "tracer/tape/tensor_facts.h"

namespace nanhound {
namespace {

constexpr int kMaxFaults = 20;
constexpr int64_t kWorkerWindowBytes = 32 << 20;
// A killed program must leave a trace that says so. So a summary is written at
// the first op, and each time the ops have grown by this factor.
constexpr uint64_t kOpsGrowthPerSummary = 128;
// Also as the steps double, but a summary can take longer than a small step.
constexpr std::chrono::seconds kTimeBetweenSummaries(1);
// A program that has run this many ops with no backward pass and no step is
// taken for inference.
constexpr uint64_t kOpsBeforeInference = 20'000;

std::optional<int64_t> WindowBytes(const pb::Options& options) {
  if (!options.has_window_bytes()) return std::nullopt;
  return options.window_bytes();
}

bool WritesParameter(const Op& op, Arguments arguments) {
  return std::any_of(
      op.inputs.begin(), op.inputs.end(), [&](const Operand& in) {
        return in.role.type == pb::Damage::PARAMETER &&
               op.kind()->info.AccessTo(in.slot, arguments).writes;
      });
}

bool SpeaksOfCuda(const std::string& message) {
  return absl::StrContains(message, "CUDA error") ||
         absl::StrContains(message, "_STATUS_") ||
         absl::StrContains(message, "device-side assert");
}

}  // namespace

bool Tracer::Finish() {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { window_.Drain(); });
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { damage_.Finish(); });
  ended_ = false;
  bool healthy = true;
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    ended_ = true;
    findings_.EndTest(/*failed=*/true);  // If one was cut short.
    healthy = scans_.health().ok();
    if (ops_ > 0 || output_.used()) WriteSummary(/*finished=*/true);
  });
  return healthy;
}

Tracer::Tracer(const pb::Options& options,
               std::unique_ptr<FixApplier> fix_applier, void (*stop)())
    : options_(options),
      fix_applier_(std::move(fix_applier)),
      stop_(stop),
      scans_(options.verdict_delay(), &coverage_),
      output_(options),
      findings_(options, &output_, &coverage_),
      history_(options),
      damage_(options, &storages_, &scans_, &findings_, &history_),
      window_(WindowBytes(options), &ledgers_, &scans_, &damage_, &coverage_),
      undo_writer_(&ledgers_, &scans_, &window_, &coverage_),
      recorder_(&storages_, &undo_writer_, &coverage_),
      failures_(&scans_, &window_, &damage_, &findings_),
      samples_step_(history_.Samples(0, 0)),
      foreign_launches_before_(LaunchLog::Get().foreign_launches()),
      wants_launches_(!options.watch()) {
  findings_.tape = &window_.settled();
}

void Tracer::Guarded(absl::FunctionRef<void()> action) {
  ThreadState& thread = ThisThread();
  if (thread.in_tracer) return;  // A finaliser that the tracer set off.
  const Lock lock(mutex_);
  if (ended_) return;
  thread.in_tracer = true;
  const absl::Cleanup leave = [&] { thread.in_tracer = false; };
  const Pool::Scope pooled(&pool_);
  const DefaultStreamScope no_external_stream;
  // The tracer's own ops must meet no mode or transform of the program's.
  const c10::impl::ForceDispatchKeyGuard plain(
      c10::default_included_set,
      c10::default_excluded_set |
          c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  try {
    action();
    if (!scans_.health().ok() && !ended_) {
      ended_ = true;
      failures_.ReportLostDevice();
    }
    if (options_.save_every_op()) return;
    incident_due_.store(findings_.has_incident_to_raise(),
                        std::memory_order_relaxed);
    if (summarised_findings_ != findings_.findings()) {
      WriteSummary(/*finished=*/false);
    }
  } catch (const std::exception& error) {
    Recover(error);
  }
}

void Tracer::Recover(const std::exception& error) {
  try {
    coverage_.Fault(Gap::kFaultInTracer, error.what());
    scans_.Abandon();
    while (scans_.PopSettled()) {
    }
    if (IsOutOfMemory(error)) window_.Release();
    if (++faults_ == kMaxFaults) {
      coverage_.Miss(Gap::kTracingStopped);
      ++pauses_;
    }
  } catch (const std::exception&) {
    ++pauses_;
  }
}

Shared<Op> Tracer::NewOp(const OpContext& context) {
  auto op = MakeShared<Op>();
  op->sequence = NextSequenceNumber();
  op->context = context;
  op->context.step = step_;
  saw_backward_ |= context.phase == pb::BACKWARD;
  // Inference never ends its first step, which is a sampled one.
  const bool inference =
      !saw_backward_ && step_ == 0 && ops_ >= kOpsBeforeInference;
  window_.SetInference(inference);
  op->sampled = samples_step_ && !worker_ && !inference;
  op->scan_all = op->sampled || options_.scan_every() || options_.fp16_range();
  return op;
}

void Tracer::Begin(TracedCall& call) {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const OpInfo& info = call.kind().info;
    window_.SetPhase(call.context.phase);
    window_.BeforeOp();
    // The wait before the update then need not last until this op is done.
    if (call.kind().spreads) scans_.FlushAll();
    Shared<Op> op = NewOp(call.context);
    op->promoted = call.promoted;
    update_needs_no_copies_ &= call.context.phase == pb::OPTIMIZER;
    op->needs_no_copies = update_needs_no_copies_;
    op->scales_loss = call.activity == Activity::kScalingLoss;
    op->seeds_backward = call.activity == Activity::kSeedingBackward &&
                         call.context.phase != pb::BACKWARD;
    op->sends = info.type() == OpInfo::Type::kCollective;
    distributed_ |= op->sends;
    op->random = info.IsRandom(call.arguments);
    if (op->random) {
      op->generator_state = call.generator_state =
          GeneratorState(call.arguments);
    }
    recorder_.RecordArguments(*op, call.arguments);
    failures_.BeforeOp(op, call.arguments);
    if (damage_.gradients_spoilt() && WritesParameter(*op, call.arguments)) {
      window_.Drain();
      damage_.BeforeParameterWrite(*op);
    }
    recorder_.PrepareWrites(*op, call.arguments, call.may_copy && !op->sends);
    call.op = std::move(op);
  });
}

void Tracer::End(TracedCall& call, Arguments results) {
  if (!call.op) return;
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const Shared<Op> op = std::move(call.op);
    op->promoted = call.promoted;
    if (call.kind().unscales) scaler_will_wait_ = true;
    if (!op->guard_only) {
      recorder_.RecordOutputs(op, call.arguments, results);
      failures_.AfterOp(*op);
    }
    // A worker hands a batch over by writing it into shared memory.
    op->sends |= worker_ && !op->outputs.empty() && op->outputs[0].borrowed;
    Append(op);
    if (worker_ && op->sends) window_.Drain();
  });
  Discard(call);
}

void Tracer::UseGpu(c10::Device gpu) {
  const int last_gpu = gpu_index_.load(std::memory_order_relaxed);
  gpu_index_.store(gpu.index(), std::memory_order_relaxed);
  if (std::exchange(wants_launches_, false)) {
    if (const absl::Status status = WatchLaunches(); !status.ok()) {
      coverage_.Miss(Gap::kKernelNames, 1, status.message());
    }
  }
  if (last_gpu >= 0) return;
  output_.UseGpu(gpu);
  // This runs before CUDA shuts down, since it is registered after.
  if (!ProcessRunsPython()) std::atexit(stop_);
}

void Tracer::Append(Shared<Op> op) {
  if (!op->outputs.empty() && op->outputs[0].device.is_cuda()) {
    UseGpu(op->outputs[0].device);
  }
  window_.Append(std::move(op));
  if (!worker_ && ops_ >= ops_at_next_summary_) {
    ops_at_next_summary_ = (ops_ + 1) * kOpsGrowthPerSummary;
    WriteSummary(/*finished=*/false);
  }
}

void Tracer::Fail(TracedCall& call, const std::string& message) {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    Shared<Op> op = std::move(call.op);
    if (!op) {
      op = NewOp(call.context);
      if (!call.arguments.empty())
        recorder_.RecordArguments(*op, call.arguments);
    }
    op->error = message;
    op->autocast_enabled = call.autocast_enabled;
    if (output_.gpu() && SpeaksOfCuda(message)) {
      scans_.CheckHealth(*output_.gpu());
    }
    failures_.NoteFailure(op, call.arguments);
    if (!op->arguments.empty()) Append(op);
  });
  Discard(call);
}

void Tracer::Discard(TracedCall& call) {
  if (!call.op) return;
  const Lock lock(mutex_);
  call.op.reset();
}

bool Tracer::ReleaseForRetry(TracedCall& call) {
  bool relieved = false;
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    call.op.reset();
    relieved = window_.Release();
    if (!relieved) return;
    if (call.generator_state.defined()) {
      RewindGenerator(call.arguments, call.generator_state);
    }
    coverage_.Miss(Gap::kWindowGivenBack);
  });
  Discard(call);
  return relieved;
}

void Tracer::NoteAllocation(const OpContext& context, Arguments results) {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    for (const at::Tensor& tensor : TensorsOf(results)) {
      recorder_.RecordAllocation(context, tensor);
    }
  });
}

void Tracer::Check(const OpContext& context, const at::Tensor& tensor,
                   Role role, const at::Tensor& replaced) {
  if (IsPaused() || !IsPlain(tensor)) return;
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (worker_) return;
    Shared<Op> check = NewOp(context);
    check->check = role;
    role.type == pb::Damage::ESCAPE
        ? recorder_.RecordRead(*check, tensor)
        : recorder_.RecordChecked(*check, tensor, replaced);
    AppendCheck(std::move(check));
    if (role.type == pb::Damage::LOSS) Settle();
  });
}

void Tracer::AppendCheck(Shared<Op> check) {
  // What no op wrote may be refilled before the check's turn comes.
  for (const Operand& input : check->inputs) {
    if (input.value && input.value->state == Value::State::kLazy &&
        !input.value->covered_by_writes) {
      scans_.Request(input);
    }
  }
  scans_.Submit();
  Append(std::move(check));
}

void Tracer::Settle() {
  scans_.FlushAll();
  window_.Poll();
}

void Tracer::SetRole(const at::Tensor& tensor, Role role) {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    recorder_.SetRole(tensor, role);
  });
}

void Tracer::LetGo(const c10::Storage& storage, bool for_good) {
  if (IsPaused() || !CanScan(storage.device()) || storage.nbytes() == 0) {
    return;
  }
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    StorageState& state = storages_.Of(storage);
    undo_writer_.LetGo(state, storage);
    state.must_not_hold |= for_good;
    if (for_good) let_some_go_for_good_ = true;
  });
}

void Tracer::EndStep() {
  const bool aside = IsPaused();
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!aside) {
      // When one rank stops, the others soon hang in a collective or are
      // killed. By then each must have saved what it knows.
      distributed_ ? window_.Drain() : Settle();
      window_.EndStep();
    }
    ++step_;
    const uint64_t written = coverage_.written_bytes;
    samples_step_ = history_.Samples(
        step_, written - std::exchange(bytes_before_step_, written));
    const bool is_due =
        step_ == 1 || (std::has_single_bit<uint64_t>(step_) &&
                       std::chrono::steady_clock::now() - summarised_at_ >=
                           kTimeBetweenSummaries);
    if (is_due && !aside) {
      WriteSummary(/*finished=*/false);
    }
  });
}

void Tracer::Miss(Gap gap, absl::string_view cause) {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    coverage_.Miss(gap, 1, cause);
  });
}

void Tracer::Miss(absl::string_view what, absl::string_view remedy,
                  uint64_t count) {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    coverage_.Miss(what, remedy, count);
  });
}

void Tracer::ReleaseMemory() {
  if (!IsPaused())
    Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { window_.Release(); });
}

void Tracer::BecomeWorker() {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    worker_ = true;
    window_.LimitBudget(kWorkerWindowBytes);
  });
}

void Tracer::ReportException(ProgramError error) {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (output_.gpu() && SpeaksOfCuda(error.messages)) {
      scans_.CheckHealth(*output_.gpu());
    }
    window_.Drain();
    const bool ours =
        !raised_.empty() && absl::StrContains(error.messages, raised_);
    if (ours || !scans_.health().ok()) return;
    const Shared<Op> variables = NewOp({});
    for (const at::Tensor& tensor : error.tensors)
      recorder_.RecordRead(*variables, tensor);
    failures_.ReportException(std::move(error), *variables);
  });
}

void Tracer::EndTest(bool failed) {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    window_.Drain();
    if (scans_.health().ok()) damage_.Finish();
    findings_.EndTest(failed);
  });
}

std::optional<std::string> Tracer::TakeIncident() {
  if (!incident_due()) return std::nullopt;
  std::optional<std::string> message;
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    message = findings_.TakeIncident();
    if (message) raised_ = *message;
  });
  return message;
}

void Tracer::WriteSummary(bool finished) {
  summarised_findings_ = findings_.findings();
  summarised_at_ = std::chrono::steady_clock::now();
  Coverage coverage = coverage_;
  if (const uint64_t launches =
          LaunchLog::Get().foreign_launches() - foreign_launches_before_) {
    coverage.Miss(Gap::kKernelsOutsideOps, launches);
  }
  if (const uint64_t lost = SiteTable::Get().lost_stacks()) {
    coverage.Miss(Gap::kSourceLines, lost);
  }
  pb::Summary summary;
  summary.set_finished(finished);
  summary.set_steps(step_);
  summary.set_reruns(reruns_);
  summary.set_skipped_updates(skipped_updates_);
  *summary.mutable_coverage() = coverage.ToProto();
  summary.mutable_coverage()->set_ops(ops_);
  findings_.AddRepeats(&summary);
  const auto is_origin = [&](uint64_t site) {
    mutex_.AssumeHeld();
    return findings_.IsOrigin(site);
  };
  history_.Summarise(is_origin, &summary);
  summary.mutable_series()->Add(series_.begin(), series_.end());
  if (last_loss_) summary.set_last_loss(*last_loss_);
  if (fix_applier_) summary.set_promoted_ops(fix_applier_->promoted_ops());
  output_.Write(std::move(summary));
}

}  // namespace nanhound
