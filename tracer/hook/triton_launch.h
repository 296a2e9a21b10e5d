// A Triton kernel runs outside the dispatcher, so the Python package reports
// each launch as a call of an op that it defines for that kernel. The session
// takes it like any other op, and a rerun launches the kernel again.
#ifndef NANHOUND_TRACER_HOOK_TRITON_LAUNCH_H_
#define NANHOUND_TRACER_HOOK_TRITON_LAUNCH_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/types/span.h"
#include "tracer/hook/borrowed_values.h"
#include "tracer/session.h"

namespace nanhound {

// It lives from just before the launch until just after, on the launching
// thread. The tensors must outlive it.
class TritonLaunch {
 public:
  // `op` is the op's name, and `call` is the package's number for the kernel's
  // other arguments. Null if the launch is not to be traced. It throws nothing.
  static std::unique_ptr<TritonLaunch> Begin(
      const char* op, absl::Span<const at::Tensor> written,
      absl::Span<const at::Tensor> read, int64_t call);

  // Without it, the session takes the kernel not to have run.
  void End();
  ~TritonLaunch();

 private:
  explicit TritonLaunch(std::shared_ptr<Session> session)
      : session_(std::move(session)) {}

  const std::shared_ptr<Session> session_;
  BorrowedValues arguments_;
  TracedCall call_;
  std::optional<RunningOp> running_;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_HOOK_TRITON_LAUNCH_H_
