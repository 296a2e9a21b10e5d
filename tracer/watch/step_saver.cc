#include "tracer/watch/step_saver.h"

#include <c10/core/impl/LocalDispatchKeySet.h>

#include <exception>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "proto/base/text.h"
#include "proto/slice.h"
#include "tracer/ops/rng_state.h"
#include "tracer/provenance/bad_elements.h"
#include "tracer/tape/tensor_facts.h"
#include "tracer/watch/step_encoder.h"

namespace nanhound {

StepSaver::StepSaver(const pb::Options& options, std::unique_ptr<Tracer> tracer)
    : first_step_(static_cast<int64_t>(options.save_step())),
      tracer_(std::move(tracer)),
      logging_(first_step_ == 0),
      log_(this, &scanners_) {}

void StepSaver::IfLogging(absl::FunctionRef<void()> action) {
  ThreadState& thread = ThisThread();
  if (!logging_ || thread.in_watcher || thread.in_tracer) return;
  const Lock lock(mutex_);
  thread.in_watcher = true;
  const absl::Cleanup leave = [&] { thread.in_watcher = false; };
  const RunningOp unseen(&thread, kUnloggedOp);
  const c10::impl::ForceDispatchKeyGuard plain(
      c10::default_included_set,
      c10::default_excluded_set |
          c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  try {
    action();
  } catch (const std::exception& error) {
    obstacle_ = error.what();
  }
}

void StepSaver::Begin(TracedCall& call) {
  IfLogging([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!obstacle_.empty()) return;
    const OpInfo& info = call.kind().info;
    if (info.IsRandom(call.arguments))
      call.generator_state = GeneratorState(call.arguments);
    if (info.may_write()) log_.BeforeWrites(call);
  });
}

void StepSaver::End(TracedCall& call, Arguments results) {
  IfLogging([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!obstacle_.empty()) return;
    const uint32_t before = log_.size();
    log_.AddOp(call, results);
    left_out_ += log_.size() == before && call.kind().may_rerun ? 1 : 0;
    if (log_.size() > kMaxOpsOfSlice) {
      obstacle_ = absl::StrCat("it has over ", kMaxOpsOfSlice, " ops");
      log_.Clear();
    }
  });
}

void StepSaver::NoteAllocation(const OpContext& context, Arguments results) {
  IfLogging([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (obstacle_.empty()) log_.AddAllocation(context, results);
  });
}

void StepSaver::Check(const OpContext& context, const at::Tensor& tensor,
                      Role role, const at::Tensor& /*replaced*/) {
  if (role.type != pb::Damage::LOSS && role.type != pb::Damage::MODULE_OUTPUT)
    return;
  IfLogging([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    log_.AddCheck(context, tensor, role, {});
  });
}

bool StepSaver::BeforeUpdate(const Update& update) {
  IfLogging([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    skipped_ |= update.guard == Update::Guard::kSkipped;
    for (const at::Tensor& gradient : update.gradients) {
      log_.AddCheck({}, gradient, {.gradient = true}, {});
      // A fused optimizer is called all the same, and skips by itself.
      skipped_ |= update.guard == Update::Guard::kScaler && IsPlain(gradient) &&
                  !IsFinite(gradient);
    }
  });
  return false;
}

void StepSaver::EndStep() {
  IfLogging([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!std::exchange(skipped_, false)) Save();
    log_.Clear();
    left_out_ = 0;
  });
  tracer_->EndStep();
  logging_ = !done_ && tracer_->progress().step >= first_step_;
}

void StepSaver::Save() {
  done_ = true;
  Draft draft;
  try {
    // The inputs may have been written on any stream.
    tracer_->CheckGpu();
    if (obstacle_.empty()) {
      absl::StatusOr<Draft> encoded = EncodeStep(log_, *this);
      obstacle_ = std::string{encoded.status().message()};
      if (encoded.ok()) draft = *std::move(encoded);
    }
  } catch (const std::exception& error) {
    obstacle_ = error.what();
  }
  pb::Finding& finding = draft.finding;
  finding.set_severity(pb::WARNING);
  finding.set_kind(pb::KIND_SAVED_STEP);
  finding.set_step(tracer_->progress().step);
  if (!obstacle_.empty()) {
    finding.mutable_slice()->add_cuts(ValidUtf8(
        absl::StrCat("The step could not be saved: ",
                     obstacle_.substr(0, obstacle_.find('\n')), ".")));
  } else if (left_out_ > 0) {
    finding.mutable_slice()->add_cuts(
        absl::StrCat(left_out_,
                     " ops, such as those on sparse tensors, cannot be run "
                     "again. Their results are the same in every precision."));
  }
  tracer_->Save(std::move(draft), /*site=*/0);
}

void StepSaver::LetGo(const c10::Storage& storage, bool /*for_good*/) {
  IfLogging([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    log_.storages().Detach(storage);
  });
}

void StepSaver::NoteUnseenCode(const std::string& what) {
  const Lock lock(mutex_);
  obstacle_ = absl::StrCat("the program runs ", what);
}

void StepSaver::ReportException(ProgramError error) {
  if (!done_.exchange(true)) tracer_->ReportException(std::move(error));
  logging_ = false;
}

bool StepSaver::Finish() {
  IfLogging([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (tracer_->progress().step == 0 && log_.size() > 0) Save();
  });
  return tracer_->Finish();
}

}  // namespace nanhound
