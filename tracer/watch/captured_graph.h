// A replay of a CUDA graph runs no op, but its capture has shown them all. So
// they are logged then. After each replay, what the graph wrote is checked, and
// if that is not finite the log is rerun for the tracer.
#ifndef NANHOUND_TRACER_WATCH_CAPTURED_GRAPH_H_
#define NANHOUND_TRACER_WATCH_CAPTURED_GRAPH_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "tracer/session.h"
#include "tracer/step_log/step_checks.h"
#include "tracer/step_log/step_log.h"
#include "tracer/watch/rerun.h"

namespace nanhound {

// Between replays it keeps none of a GPU's memory alive, and it may outlive the
// session that saw the capture. Thread-safe. No method throws: a fault inside
// is counted under coverage.
class CapturedGraph final : private StepStorages::Host {
 public:
  // `room` is for copies of the inputs that a replay overwrites.
  CapturedGraph(c10::Device device, int64_t room);

  // During the capture. They launch nothing, and pass over the ops that are not
  // being captured.
  void AddOp(Tracer& tracer, const TracedCall& call, Arguments results);
  void AddAllocation(Tracer& tracer, const OpContext& context,
                     Arguments results);
  void AddCheck(Tracer& tracer, const OpContext& context,
                const at::Tensor& tensor, Role role);

  // Call these three in order, the first before the launch.
  void BeginReplay(Session& session);
  // Waits for the device. See SignatureOf(); it is 0 too while the weights stay
  // non-finite after an incident.
  uint64_t CheckReplay(Session& session);
  void EndReplay(Session& session, bool reruns);

 private:
  // What a replay has written and the program can still reach.
  struct Replay {
    std::vector<at::Tensor> written;  // Each is all of a storage.
    std::vector<at::Tensor> checked;  // In parallel with `checks_`.
    std::vector<at::Tensor> scanned;  // Among those two.
    at::Tensor generator_state;
    std::vector<FailedCheck> failed;
  };

  int64_t BudgetOn(c10::Device /*device*/) override { return room_; }
  Role RoleOf(const c10::Storage& /*storage*/,
              const Extent& /*extent*/) override {
    return {};
  }

  // Runs `action` under the lock, and swallows what it throws.
  void Guarded(Tracer& tracer, absl::FunctionRef<void()> action);
  bool IsCaptured(Arguments arguments, Arguments results) const;
  void FindWritten(Tracer& tracer);
  const FailedCheck* SpoiltWeight() const;
  RerunResult Rerun(Tracer& tracer);

  const c10::Device device_;
  const int64_t room_;
  // All that follows is guarded by one lock for all graphs, which is taken
  // before a session's.
  StepLog log_;
  std::vector<uint32_t> checks_;  // Entries of the log.
  // A kernel takes these by value, so the program need not keep them.
  std::vector<at::Tensor> host_scalars_;
  bool is_random_ = false;
  bool weights_spoilt_ = false;
  Replay replay_;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_WATCH_CAPTURED_GRAPH_H_
