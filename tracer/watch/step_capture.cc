#include "tracer/watch/step_capture.h"

#include <exception>

#include "absl/strings/str_cat.h"
#include "proto/slice.h"
#include "tracer/ops/rng_state.h"
#include "tracer/watch/step_encoder.h"

namespace nanhound {

void StepCapture::Try(absl::FunctionRef<void()> action) {
  if (!obstacle_.empty()) return;
  try {
    action();
  } catch (const std::exception& error) {
    GiveUp(error.what());
  }
}

bool StepCapture::GiveUp(absl::string_view why) {
  if (!obstacle_.empty()) return false;
  obstacle_ = std::string{why};
  log_.Clear();
  return true;
}

void StepCapture::Begin(TracedCall& call) {
  Try([&] {
    const OpInfo& info = call.kind().info;
    if (info.IsRandom(call.arguments))
      call.generator_state = GeneratorState(call.arguments);
    if (info.may_write()) log_.BeforeWrites(call);
  });
}

void StepCapture::End(const TracedCall& call, Arguments results) {
  Try([&] {
    const uint32_t before = log_.size();
    if (call.kind().is_triton) {
      log_.LeaveOut(call);
    } else {
      log_.AddOp(call, results);
    }
    left_out_ += log_.size() == before && call.kind().may_rerun ? 1 : 0;
    if (log_.size() > kMaxOpsOfSlice)
      GiveUp(absl::StrCat("it has over ", kMaxOpsOfSlice, " ops"));
  });
}

void StepCapture::NoteAllocation(const OpContext& context, Arguments results) {
  Try([&] { log_.AddAllocation(context, results); });
}

void StepCapture::Check(const OpContext& context, const at::Tensor& tensor,
                        Role role) {
  if (role.type == pb::Damage::LOSS || role.type == pb::Damage::MODULE_OUTPUT)
    Try([&] { log_.AddCheck(context, tensor, role, {}); });
}

void StepCapture::AddGradients(const Update& update) {
  Try([&] {
    for (const at::Tensor& gradient : update.gradients)
      log_.AddCheck({}, gradient, {.gradient = true}, {});
  });
}

void StepCapture::NoteKernelError(const at::Tensor& result,
                                  const std::string& kernel, double error) {
  Try([&] {
    const uint32_t entry = log_.AddCheck({}, result, {}, {});
    if (entry != kNone) kernel_errors_[entry] = {kernel, error};
  });
}

void StepCapture::LetGo(const c10::Storage& storage) {
  Try([&] { log_.storages().Detach(storage); });
}

void StepCapture::NoteUnseenCode(const std::string& what) {
  GiveUp(absl::StrCat("the program runs ", what));
}

Draft StepCapture::Encode(int64_t most_bytes) {
  if (!obstacle_.empty()) return UnsavedStep(obstacle_);
  // The inputs may have been written on any stream.
  tracer_->CheckGpu();
  Draft draft = EncodeStep(log_, *this, most_bytes, kernel_errors_);
  if (left_out_ > 0 && !draft.finding.slice().ops().empty()) {
    draft.finding.mutable_slice()->add_cuts(
        absl::StrCat(left_out_,
                     " ops, such as Triton kernels and those on sparse "
                     "tensors, cannot be run again. "
                     "Their results are the same in every precision."));
  }
  return draft;
}

}  // namespace nanhound
