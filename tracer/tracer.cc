#include "tracer/tracer.h"

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <pthread.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <exception>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "proto/base/status_macros.h"
#include "proto/io/fix.h"
#include "tracer/base/cpython.h"
#include "tracer/ops/rng_state.h"
#include "tracer/site/launch_log.h"
#include "tracer/site/site_table.h"
#include "tracer/site/thread_state.h"
#include "tracer/tape/tensor_facts.h"

namespace nanhound {
namespace {

constexpr int kMaxFaults = 20;
constexpr int64_t kWorkerWindowBytes = 32 << 20;
// A killed program must leave a trace that says so. So a summary is written at
// the first op, and each time the ops have grown by this factor.
constexpr uint64_t kOpsGrowthPerSummary = 128;
// A program that has run this many ops with no backward pass and no step is
// taken for inference.
constexpr uint64_t kOpsBeforeInference = 20'000;

std::shared_ptr<Tracer>* active ABSL_GUARDED_BY(TableMutex()) =
    new std::shared_ptr<Tracer>;

std::optional<int64_t> WindowBytes(const pb::Options& options) {
  if (!options.has_window_bytes()) return std::nullopt;
  return options.window_bytes();
}

bool SpeaksOfCuda(const std::string& message) {
  return absl::StrContains(message, "CUDA error") ||
         absl::StrContains(message, "_STATUS_") ||
         absl::StrContains(message, "device-side assert");
}

}  // namespace

std::shared_ptr<Tracer> Tracer::Active() {
  const Lock lock(TableMutex());
  return *active;
}

absl::Status Tracer::Start(const pb::Options& options) {
  // A child must not touch its parent's tape, let alone free its GPU tensors.
  static const int registered =
      pthread_atfork(nullptr, nullptr, []() ABSL_NO_THREAD_SAFETY_ANALYSIS {
        active = new std::shared_ptr<Tracer>;
      });
  static_cast<void>(registered);
  if (Active()) return absl::FailedPreconditionError("it is tracing already");
  std::unique_ptr<FixApplier> fixer;
  if (!options.fix_file().empty()) {
    NANHOUND_ASSIGN_OR_RETURN(const pb::Fix fix, ReadFix(options.fix_file()));
    fixer = std::make_unique<FixApplier>(fix);
  }
  auto tracer = std::make_shared<Tracer>(options, std::move(fixer));
  const Lock lock(TableMutex());
  *active = std::move(tracer);
  return absl::OkStatus();
}

void Tracer::Stop() {
  std::shared_ptr<Tracer> tracer;
  {
    const Lock lock(TableMutex());
    tracer.swap(*active);
  }
  if (!tracer) return;
  const bool lost_device = !tracer->Finish();
  // Freeing a tensor of a dead context can abort the process.
  if (lost_device) new std::shared_ptr<Tracer>(tracer);
}

bool Tracer::Finish() {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { window_.Drain(); });
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { damage_.Finish(); });
  ended_ = false;
  bool healthy = true;
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    ended_ = true;
    healthy = scans_.health().ok();
    if (ops_ > 0 || output_.used()) WriteSummary(/*finished=*/true);
  });
  return healthy;
}

Tracer::Tracer(const pb::Options& options,
               std::unique_ptr<FixApplier> fix_applier)
    : options_(options),
      fix_applier_(std::move(fix_applier)),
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
      foreign_launches_before_(LaunchLog::Get().foreign_launches()) {}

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

bool Tracer::IsPaused() {
  if (pauses_ > 0 || ended_) return true;
  const int gpu = gpu_index_;
  return gpu >= 0 && IsCapturing(CurrentStream(c10::Device(c10::kCUDA, gpu)));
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

Shared<Op> Tracer::Begin(const OpContext& context, Arguments arguments,
                         bool promoted, bool may_copy) {
  Shared<Op> begun;
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const OpInfo& info = context.own.op->info;
    const Activity activity = ThisThread().activity;
    window_.SetPhase(context.phase);
    Shared<Op> op = NewOp(context);
    op->promoted = promoted;
    op->scales_loss = activity == Activity::kScalingLoss;
    op->seeds_backward =
        activity == Activity::kSeedingBackward && context.phase != pb::BACKWARD;
    op->sends = info.type() == OpInfo::Type::kCollective;
    distributed_ |= op->sends;
    op->random = info.IsRandom(arguments);
    if (op->random) op->generator_state = GeneratorState(arguments);
    recorder_.RecordArguments(*op, arguments);
    failures_.BeforeOp(op, arguments);
    recorder_.PrepareWrites(*op, arguments, may_copy && !op->sends);
    begun = std::move(op);
  });
  return begun;
}

void Tracer::End(Shared<Op> op, Arguments arguments, Arguments results) {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const Shared<Op> own = std::move(op);
    recorder_.RecordOutputs(own, arguments, results);
    failures_.AfterOp(*own);
    // A worker hands a batch over by writing it into shared memory.
    own->sends |= worker_ && !own->outputs.empty() && own->outputs[0].borrowed;
    Append(own);
    if (worker_ && own->sends) window_.Drain();
  });
  Discard(std::move(op));
}

void Tracer::Append(Shared<Op> op) {
  if (!op->outputs.empty() && op->outputs[0].device.is_cuda()) {
    const c10::Device gpu = op->outputs[0].device;
    const int last_gpu = gpu_index_.load(std::memory_order_relaxed);
    gpu_index_.store(gpu.index(), std::memory_order_relaxed);
    if (last_gpu < 0) {
      output_.UseGpu(gpu);
      if (const absl::Status status = WatchLaunches(); !status.ok()) {
        coverage_.Miss(Gap::kKernelNames, 1, status.message());
      }
      // This runs before CUDA shuts down, since it is registered after.
      if (!ProcessRunsPython()) std::atexit(Stop);
    }
  }
  window_.Append(std::move(op));
  if (!worker_ && ops_ >= ops_at_next_summary_) {
    ops_at_next_summary_ = (ops_ + 1) * kOpsGrowthPerSummary;
    WriteSummary(/*finished=*/false);
  }
}

void Tracer::Fail(Shared<Op> op, const OpContext& context, Arguments arguments,
                  const std::string& message) {
  const bool autocast = AutocastIsOn();
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    Shared<Op> own = std::move(op);
    if (!own) {
      own = NewOp(context);
      if (!arguments.empty()) recorder_.RecordArguments(*own, arguments);
    }
    own->error = message;
    own->autocast_enabled = autocast;
    if (output_.gpu() && SpeaksOfCuda(message)) {
      scans_.CheckHealth(*output_.gpu());
    }
    failures_.NoteFailure(own, arguments);
    if (!own->arguments.empty()) Append(own);
  });
  Discard(std::move(op));
}

void Tracer::Discard(Shared<Op> op) {
  if (!op) return;
  const Lock lock(mutex_);
  op.reset();
}

bool Tracer::ReleaseForRetry(Shared<Op> op, Arguments arguments) {
  bool relieved = false;
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const at::Tensor state = op ? op->generator_state : at::Tensor();
    op.reset();
    relieved = window_.Release();
    if (!relieved) return;
    if (state.defined()) RewindGenerator(arguments, state);
    coverage_.Miss(Gap::kWindowGivenBack);
  });
  Discard(std::move(op));
  return relieved;
}

void Tracer::NoteAllocation(const OpContext& context, Arguments results) {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    for (const at::Tensor& tensor : TensorsOf(results)) {
      recorder_.RecordAllocation(context, tensor);
    }
  });
}

void Tracer::Check(const at::Tensor& tensor, Role role,
                   const at::Tensor& replaced) {
  if (IsPaused() || !IsPlain(tensor)) return;
  const OpContext context = CaptureContext(nullptr);
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (worker_) return;
    Shared<Op> check = NewOp(context);
    check->check = role;
    recorder_.RecordChecked(*check, tensor, replaced);
    // What no op wrote may be refilled before the check's turn comes.
    if (const Operand& input = check->inputs.front();
        input.value && input.value->state == Value::State::kLazy &&
        !input.value->covered_by_writes) {
      scans_.Request(input);
      scans_.Submit();
    }
    Append(std::move(check));
    if (role.type == pb::Damage::LOSS) Settle();
  });
}

void Tracer::Settle() {
  scans_.FlushAll();
  window_.Poll();
}

void Tracer::Watch(const at::Tensor& tensor, Role role) {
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
    if (std::has_single_bit<uint64_t>(step_) && !aside) {
      WriteSummary(/*finished=*/false);
    }
  });
}

void Tracer::NoteLoss(double loss) {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { last_loss_ = loss; });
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

void Tracer::Pause() {
  ReleaseMemory();
  ++pauses_;
}

void Tracer::BecomeWorker() {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    worker_ = true;
    window_.LimitBudget(kWorkerWindowBytes);
  });
}

void Tracer::ReportException(pb::Finding exception,
                             const std::string& messages) {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (output_.gpu() && SpeaksOfCuda(messages)) {
      scans_.CheckHealth(*output_.gpu());
    }
    window_.Drain();
    const bool ours = !raised_.empty() && absl::StrContains(messages, raised_);
    if (ours || !scans_.health().ok()) return;
    failures_.ReportException(std::move(exception), messages, step_);
  });
}

std::optional<std::string> Tracer::TakeIncident() {
  if (!incident_due_.load(std::memory_order_relaxed)) return std::nullopt;
  std::optional<std::string> message;
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    message = findings_.TakeIncident();
    if (message) raised_ = *message;
  });
  return message;
}

void Tracer::WriteSummary(bool finished) {
  summarised_findings_ = findings_.findings();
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
  *summary.mutable_coverage() = coverage.ToProto();
  summary.mutable_coverage()->set_ops(ops_);
  findings_.AddRepeats(&summary);
  history_.Summarise([&findings = findings_](
                         uint64_t site) { return findings.IsOrigin(site); },
                     &summary);
  if (last_loss_) summary.set_last_loss(*last_loss_);
  if (fix_applier_) summary.set_promoted_ops(fix_applier_->promoted_ops());
  output_.Write(std::move(summary));
}

}  // namespace nanhound
