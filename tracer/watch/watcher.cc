#include "tracer/watch/watcher.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "tracer/site/launch_log.h"
#include "tracer/tape/tensor_facts.h"
#include "tracer/watch/own_ops.h"
#include "tracer/watch/peers.h"
#include "tracer/watch/rerun.h"
#include "tracer/watch/rerun_memory.h"
#include "tracer/watch/unexplained.h"

namespace nanhound {
namespace {

constexpr double kShareOfHost = 1.0 / 20;
// What empty_cache() leaves the log: enough for most batches and buffers.
constexpr double kShareAfterEmptyCache = 1.0 / 8;

}  // namespace

Watcher::Watcher(const pb::Options& options, std::unique_ptr<Tracer> tracer)
    : options_(options),
      tracer_(std::move(tracer)),
      scanners_(options.verdict_delay()),
      log_(this, &scanners_),
      checks_(&scanners_),
      weight_checks_(&scanners_),
      early_check_(&log_, &scanners_),
      foreign_launches_(LaunchLog::Get().foreign_launches()) {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (tracer_->samples_step()) StartTracing(Tracer::Stretch::kRoutine);
  });
}

int64_t Watcher::BudgetOn(c10::Device device) {
  const int64_t total = tracer_->UseDevice(device);
  if (options_.has_window_bytes()) return options_.window_bytes();
  return total * (device.is_cpu() ? kShareOfHost : kFrugalShare);
}

void Watcher::Guarded(absl::FunctionRef<void()> action) {
  const PlainOps plain;
  Locked(ThisThread(), action);
}

void Watcher::Queue(StepChecks& checks, const OpContext& context,
                    absl::Span<const at::Tensor> tensors, Role role,
                    uint32_t entry, LossValue loss) {
  const absl::Status status =
      checks.Queue(context, tensors, role, entry, std::move(loss));
  if (status.ok()) return;
  tracer_->CheckGpu();
  tracer_->Fault(Gap::kScanNotQueued, status.message());
}

StepChecks::Verdict Watcher::Wait(StepChecks& checks) {
  absl::StatusOr<StepChecks::Verdict> verdict = checks.Wait();
  if (verdict.ok()) return *std::move(verdict);
  if (absl::IsAborted(verdict.status())) tracer_->CheckGpu();
  tracer_->Fault(Gap::kDeviceSilent, "the device did not answer");
  return {};
}

bool Watcher::CheckAndRead(const OpContext& context, const at::Tensor& tensor,
                           Role role, const at::Tensor& replaced,
                           const LossValue& loss) {
  if (tracer_->IsPaused() || !IsPlain(tensor)) return false;
  bool is_queued = false;
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (role.type == pb::Damage::ESCAPE) return OnRead(context, tensor);
    if (role.type == pb::Damage::LOSS) JudgeIfNoUpdateWill();
    if (role.type == pb::Damage::LOSS && context.phase != pb::OPTIMIZER &&
        update_) {
      // The optimizer raised, or is calling its closure again.
      update_.reset();
      updating_ = false;
    }
    if (tracing_) tracer_->Check(context, tensor, role, replaced);
    // The tracer has the loss too, but only this check can tell in time whether
    // to skip the step. And the weights get their own.
    if (tracing_ ? role.type != pb::Damage::LOSS : updating_.load()) return;
    const bool logs = !tracing_ && unseen_code_.empty();
    Queue(checks_, context, {tensor}, role,
          logs ? log_.AddCheck(context, tensor, role, replaced) : kNone, loss);
    is_queued = true;
  });
  return is_queued;
}

LossValue Watcher::CheckAndReadLoss(const OpContext& context,
                                    const at::Tensor& loss) {
  auto value = std::make_shared<std::atomic<double>>(NAN);
  return CheckAndRead(context, loss, {pb::Damage::LOSS}, {}, value) ? value
                                                                    : nullptr;
}

void Watcher::SetRole(const at::Tensor& tensor, Role role) {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    tracer_->SetRole(tensor, role);
    if (!tracing_) log_.AddRole(tensor, role);
  });
}

void Watcher::CheckWrittenWeights() {
  std::vector<StorageId> written = std::exchange(stretch_.written, {});
  absl::c_sort(written);
  written.erase(std::unique(written.begin(), written.end()), written.end());
  std::vector<at::Tensor> tensors;
  for (const StorageId id : written) {
    const LoggedStorage& logged = log_.storages()[id];
    const c10::Storage storage = logged.Live();
    if (storage && c10::isFloatingType(logged.dtype) &&
        RoleOf(storage, {0, logged.bytes}).type != pb::Damage::NONE) {
      tensors.push_back(ElementsOf(storage, logged.dtype));
    }
  }
  // NameByStorage() gives each its own role.
  Queue(checks_, {}, tensors, {pb::Damage::BUFFER});
}

double Watcher::Judge(Update* update, bool must_catch_up) {
  CheckWrittenWeights();
  StepChecks::Verdict verdict = Wait(checks_);
  JudgeWeights();
  if (update) update->gradient_norms = std::move(verdict.gradient_norms);
  std::vector<FailedCheck> failed;
  for (FailedCheck& check : verdict.failed) {
    if (check.role.gradient && update != nullptr) {
      const at::Tensor& parameter = update->parameters[check.index];
      if (const std::optional<Region> region = TracedRegionOf(parameter)) {
        check.role.name = RoleOf(StorageOf(parameter), region->extent).name;
      }
      if (!tracing_ && unseen_code_.empty()) {
        const at::Tensor& gradient = update->gradients[check.index];
        check.entry = log_.AddCheck(
            check.context,
            gradient.is_sparse() ? SparseValuesOf(gradient) : gradient,
            check.role, {});
      }
    } else if (check.role.type == pb::Damage::BUFFER && check.role.name == 0) {
      NameByStorage(check);
    } else if (check.role.type == pb::Damage::LOSS && stretch_.scales_loss &&
               check.census.nan == 0) {
      // The scale may be all that is wrong.
      check.role.type = pb::Damage::NONE;
    }
    if (policy_.IsHarmless(check)) continue;
    policy_.NoteFailure(check.role.gradient ||
                        check.role.type == pb::Damage::LOSS);
    failed.push_back(std::move(check));
  }
  if (!tracing_ && failed.empty() && stretch_.after_backward && log_.size() > 0)
    tracer_->NoteGoodGradients();
  if (tracing_ || tracer_->ended() || (failed.empty() && !must_catch_up)) {
    return verdict.largest_gradient;
  }
  const bool is_damage = absl::c_any_of(failed, IsSurelyDamage);
  const bool is_first = is_damage && !tracer_->has_incident();
  if (must_catch_up ||
      (!policy_.weights_spoilt() && policy_.TakeRerun(is_first))) {
    CatchUp(failed);
  } else {
    if (!policy_.weights_spoilt()) tracer_->Miss(Gap::kTooManyReruns, "");
    if (is_damage) tracer_->RepeatLastIncident();
  }
  return verdict.largest_gradient;
}

void Watcher::CatchUp(const std::vector<FailedCheck>& failed) {
  // The log's inputs may have been written on any stream.
  tracer_->CheckGpu();
  if (tracer_->ended()) return;
  const int64_t step = tracer_->step();
  const uint64_t damage_before = tracer_->damage_count();
  RerunRequest request{
      .end = log_.size(),
      .with_peers = !failed.empty() && PeersRerunToo(log_, step)};
  for (const FailedCheck& check : failed) {
    request.failed_checks.insert(check.entry);
    // Stopping there spares the memory that the backward pass would need.
    if (check.role.type == pb::Damage::LOSS && check.entry != kNone &&
        !request.with_peers) {
      request.end = std::min(request.end, check.entry + 1);
    }
  }
  RerunResult rerun{.flaw = absl::StrCat("the program runs ", unseen_code_)};
  tracer_->BeginStretch(unseen_code_.empty() ? Tracer::Stretch::kRerun
                                             : Tracer::Stretch::kSuspect);
  tracing_ = true;
  if (unseen_code_.empty()) {
    rerun = RerunLog(log_, request, &scanners_, tracer_.get());
  }
  if (rerun.flaw.empty() &&
      LaunchLog::Get().foreign_launches() > foreign_launches_) {
    rerun.flaw = "the program launches kernels outside any op";
  }
  tracer_->Drain();
  tracer_->CheckGpu();
  if (tracer_->ended()) return;

  const auto must_be_told = [&](const FailedCheck& check) {
    return IsSurelyDamage(check) ||
           check.role.type == pb::Damage::MODULE_OUTPUT ||
           (check.role.type == pb::Damage::PARAMETER && check.census.nan > 0);
  };
  const auto first = absl::c_find_if(failed, must_be_told);
  bool explained = tracer_->damage_count() != damage_before;
  if (!explained && rerun.failed_again.empty() && first != failed.end()) {
    ReportUnexplained(*first, step, log_, rerun, tracer_.get());
    explained = true;
  }
  if (rerun.flaw.empty() || explained) {
    for (const FailedCheck& check : failed) {
      const bool is_weight =
          check.role.type == pb::Damage::PARAMETER && !check.role.gradient;
      is_weight&& explained ? policy_.NoteWeights(true)
                            : policy_.NoteHarmless(check);
    }
  }
  // The rest of a step whose fault has been told would only show its effects.
  explained || request.end < log_.size()
      ? StartLogging()
      : StartTracing(Tracer::Stretch::kSuspect);
}

void Watcher::CatchUpAndTrace() {
  Judge(nullptr, /*must_catch_up=*/true);
  if (!tracing_) StartTracing(Tracer::Stretch::kSuspect);
}

void Watcher::NoteCapture() {
  LookIntoFailures();
  tracer_->NoteCapture();
}

void Watcher::TraceFromHere() {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!tracing_) CatchUpAndTrace();
  });
}

void Watcher::ClearLog() {
  log_.Clear();
  early_check_.Clear();
  stretch_.written.clear();
  checks_.ForgetEntries();
}

void Watcher::StartTracing(Tracer::Stretch stretch) {
  ClearLog();
  tracer_->BeginStretch(stretch);
  tracing_ = true;
}

void Watcher::StartLogging() {
  if (tracing_.exchange(false)) tracer_->EndStretch();
  if (tracer_->ended()) return;
  ClearLog();
}

void Watcher::EndStep() {
  const bool paused = tracer_->IsPaused();
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (paused) return tracer_->EndStep();
    // The weights' verdict can wait for the next step's, unless it decides what
    // that step gets.
    CheckWrittenWeights();
    const bool in_doubt =
        tracing_ || policy_.failed() || weight_checks_.Ready();
    if (in_doubt || !checks_.Ready() || !checks_.failed().empty()) {
      Judge();
    }
    if (tracer_->samples_step()) policy_.NoteSampledStep();
    tracer_->EndStep();
    const bool sampled = tracer_->samples_step();
    if (sampled) JudgeWeights();
    if (policy_.EndStep() && !has_dear_graph_) {
      StartTracing(Tracer::Stretch::kSuspect);
    } else {
      StartLogging();
      if (sampled && !policy_.weights_spoilt() && !has_dear_graph_)
        StartTracing(Tracer::Stretch::kRoutine);
    }
    stretch_ = {.first_op = tracer_->ops()};
    stretch_may_end_ = false;
  });
}

void Watcher::LetGo(const c10::Storage& storage, bool for_good) {
  if (tracer_->IsPaused()) return;
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (tracing_ || for_good) tracer_->LetGo(storage, for_good);
    log_.storages().Detach(storage);
  });
}

void Watcher::ReleaseMemory() {
  if (tracer_->IsPaused()) return;
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (tracing_) tracer_->ReleaseMemory();
    log_.storages().Shrink(kShareAfterEmptyCache);
  });
}

void Watcher::NoteUnseenCode(const std::string& what) {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!unseen_code_.empty()) return;
    unseen_code_ = what;
    ClearLog();
  });
}

void Watcher::ReportException(ProgramError error) {
  // The tracer needs the ops that led up to it, unless it is the incident.
  if (!tracer_->IsPaused()) {
    Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      Judge(nullptr, /*must_catch_up=*/!tracer_->has_incident());
    });
  }
  tracer_->ReportException(std::move(error));
}

void Watcher::EndTest(bool failed) {
  if (!tracer_->IsPaused()) {
    Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      if (failed) Judge();
      Wait(checks_);
      StartLogging();
      policy_ = {};
      stretch_ = {.first_op = tracer_->ops()};
      stretch_may_end_ = false;
    });
  }
  tracer_->EndTest(failed);
}

void Watcher::LookIntoFailures() {
  if (tracer_->IsPaused()) return;
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { Judge(); });
}

}  // namespace nanhound
