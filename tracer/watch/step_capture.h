// Logs one step only to save it, for `compare`. Call it inside an OwnOps. What
// goes wrong becomes the reason why the step is not saved, so it throws
// nothing. Not thread-safe.
#ifndef NANHOUND_TRACER_WATCH_STEP_CAPTURE_H_
#define NANHOUND_TRACER_WATCH_STEP_CAPTURE_H_

#include <cstdint>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/strings/string_view.h"
#include "tracer/session.h"
#include "tracer/step_log/step_log.h"
#include "tracer/tracer.h"
#include "tracer/watch/step_encoder.h"

namespace nanhound {

// The methods that Session has too are called as those are.
class StepCapture final : private StepStorages::Host {
 public:
  // It may keep alive this share of a device's memory. The pointee must outlive
  // it.
  StepCapture(Tracer* tracer, double share_of_memory)
      : tracer_(tracer), share_(share_of_memory), log_(this, &scanners_) {}

  void Begin(TracedCall& call);
  void End(const TracedCall& call, Arguments results);
  void NoteAllocation(const OpContext& context, Arguments results);
  void Check(const OpContext& context, const at::Tensor& tensor, Role role);
  void AddGradients(const Update& update);
  void NoteKernelError(const at::Tensor& result, const std::string& kernel,
                       double error);
  void LetGo(const c10::Storage& storage);
  void NoteUnseenCode(const std::string& what);
  // Lets go of all that it holds. False if it had given up already.
  bool GiveUp(absl::string_view why);

  bool has_begun() const { return log_.size() > 0 || !obstacle_.empty(); }
  // As EncodeStep().
  Draft Encode(int64_t most_bytes);

 private:
  int64_t BudgetOn(c10::Device device) override {
    return tracer_->UseDevice(device) * share_;
  }
  Role RoleOf(const c10::Storage& storage, const Extent& extent) override {
    return tracer_->RoleOf(storage, extent);
  }
  void Try(absl::FunctionRef<void()> action);

  Tracer* const tracer_;
  const double share_;
  Scanners scanners_{0};
  StepLog log_;
  KernelErrors kernel_errors_;
  uint64_t left_out_ = 0;
  std::string obstacle_;  // Why it cannot be saved.
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_WATCH_STEP_CAPTURE_H_
