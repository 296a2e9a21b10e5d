#include "tracer/watch/captured_graph.h"

#include <exception>
#include <utility>

#include "absl/algorithm/container.h"
#include "tracer/base/locks.h"
#include "tracer/ops/argument_codec.h"
#include "tracer/ops/rng_state.h"
#include "tracer/tape/tensor_facts.h"
#include "tracer/watch/own_ops.h"
#include "tracer/watch/rerun_memory.h"
#include "tracer/watch/unexplained.h"

namespace nanhound {
namespace {

// A server has dozens of graphs, and a scanner has pinned memory.
struct SharedByGraphs {
  GilAwareMutex mutex;
  Scanners scanners{/*cpu_delay_polls=*/0};
};

SharedByGraphs& AllGraphs() {
  static SharedByGraphs& shared = *new SharedByGraphs;
  return shared;
}

}  // namespace

CapturedGraph::CapturedGraph(c10::Device device, int64_t room)
    : device_(device), room_(room), log_(this, &AllGraphs().scanners) {
  log_.storages().OnlyRefer();
}

void CapturedGraph::Guarded(Tracer& tracer, absl::FunctionRef<void()> action) {
  const ThreadState& thread = ThisThread();
  if (thread.in_watcher || thread.in_tracer) return;
  const Lock lock(AllGraphs().mutex);
  try {
    action();
  } catch (const std::exception& error) {
    tracer.Fault(Gap::kFaultInTracer, error.what());
  }
}

bool CapturedGraph::IsCaptured(Arguments arguments, Arguments results) const {
  if (device_.is_cuda() && !IsCapturingOn(device_)) return false;
  const auto is_on_device = [&](const at::Tensor& tensor) {
    return tensor.device() == device_;
  };
  return absl::c_any_of(TensorsOf(results), is_on_device) ||
         absl::c_any_of(TensorsOf(arguments), is_on_device);
}

void CapturedGraph::AddOp(Tracer& tracer, const TracedCall& call,
                          Arguments results) {
  Guarded(tracer, [&] {
    if (!IsCaptured(call.arguments, results)) return;
    is_random_ |= call.kind().info.IsRandom(call.arguments);
    for (at::Tensor& tensor : TensorsOf(call.arguments)) {
      if (tensor.device() != device_ && tensor.dim() == 0)
        host_scalars_.push_back(std::move(tensor));
    }
    log_.AddOp(call, results);
  });
}

void CapturedGraph::AddAllocation(Tracer& tracer, const OpContext& context,
                                  Arguments results) {
  Guarded(tracer, [&] {
    if (IsCaptured({}, results)) log_.AddAllocation(context, results);
  });
}

void CapturedGraph::AddCheck(Tracer& tracer, const OpContext& context,
                             const at::Tensor& tensor, Role role) {
  Guarded(tracer, [&] {
    if (!IsCaptured({}, {tensor})) return;
    const uint32_t entry = log_.AddCheck(context, tensor, role, {});
    if (entry != kNone) checks_.push_back(entry);
  });
}

void CapturedGraph::FindWritten(Tracer& tracer) {
  for (StorageId id = 0; id < log_.storages().size(); ++id) {
    const LoggedStorage& logged = log_.storages()[id];
    // What was allocated and not written, a kernel outside any op may fill.
    if (logged.last_writer == kNone && logged.allocation == kNone) continue;
    const c10::Storage storage(logged.owner.lock());
    if (!storage || storage.nbytes() == 0) continue;
    replay_.written.push_back(ElementsOf(storage, logged.dtype));
    // A server's cache may take most of the card, too much to read each time.
    if (!logged.input || logged.input->copy ||
        tracer.RoleOf(storage, {0, logged.bytes}).type ==
            pb::Damage::PARAMETER) {
      replay_.scanned.push_back(replay_.written.back());
    }
  }
  for (const uint32_t entry : checks_) {
    const LoggedTensor logged = log_.ArgumentsOf(entry)[0];
    const c10::Storage storage = logged.storage == kNone
                                     ? c10::Storage()
                                     : log_.storages()[logged.storage].Live();
    replay_.checked.push_back(
        storage ? ViewOf(storage, logged.dtype, log_.SizesOf(logged),
                         log_.StridesOf(logged), logged.offset)
                : at::Tensor());
    if (storage) replay_.scanned.push_back(replay_.checked.back());
  }
}

void CapturedGraph::BeginReplay(Session& session) {
  Guarded(session.tracer(), [&] {
    session.NoteReplay();
    session.tracer().CountOps(log_.size());
    session.tracer().UseDevice(device_);
    replay_ = {};
    {
      const OwnOps own;
      log_.storages().KeepInputs();
      FindWritten(session.tracer());
      if (is_random_) replay_.generator_state = GeneratorState({device_});
    }
    for (const at::Tensor& tensor : replay_.written)
      session.LetGo(StorageOf(tensor), /*for_good=*/false);
  });
}

const FailedCheck* CapturedGraph::SpoiltWeight() const {
  for (const FailedCheck& check : replay_.failed) {
    // A table of log-probabilities may hold -inf by design.
    if (check.role.type == pb::Damage::PARAMETER &&
        check.census.nan + check.census.pos_inf > 0) {
      return &check;
    }
  }
  return nullptr;
}

uint64_t CapturedGraph::CheckReplay(Session& session) {
  Tracer& tracer = session.tracer();
  uint64_t signature = 0;
  Guarded(tracer, [&] {
    const OwnOps own;
    const std::vector<at::Tensor>& tensors = replay_.scanned;
    auto failed = FailuresOf(tensors, &AllGraphs().scanners);
    if (!failed.ok()) {
      tracer.CheckGpu();
      return tracer.Fault(Gap::kScanNotQueued, failed.status().message());
    }
    replay_.failed = *std::move(failed);
    for (FailedCheck& check : replay_.failed)
      check.role = tracer.RoleOf(StorageOf(tensors[check.index]), check.extent);
    weights_spoilt_ &= SpoiltWeight() != nullptr;
    if (weights_spoilt_) replay_.failed.clear();
    signature = SignatureOf(replay_.failed);
  });
  return signature;
}

RerunResult CapturedGraph::Rerun(Tracer& tracer) {
  const OwnOps own;
  RerunRequest request{.end = log_.size()};
  // The program may not have kept its loss, so that it could not be checked.
  for (const uint32_t entry : checks_) {
    if (log_[entry].role.type == pb::Damage::LOSS)
      request.failed_checks.insert(entry);
  }
  // The graph's ops draw one after another from the state at its launch.
  const BorrowedGenerator generator({device_}, replay_.generator_state);
  return RerunLog(log_, request, &AllGraphs().scanners, &tracer);
}

void CapturedGraph::EndReplay(Session& session, bool reruns) {
  Tracer& tracer = session.tracer();
  Guarded(tracer, [&] {
    if (reruns) session.TraceFromHere();
    const uint64_t damage_before = tracer.damage_count();
    RerunResult rerun = reruns ? Rerun(tracer) : RerunResult();
    log_.storages().LoseAll();
    for (const at::Tensor& tensor : replay_.written) {
      if (!rerun.handed_over.contains(StorageOf(tensor).unsafeGetStorageImpl()))
        tracer.NoteGraphWrite(tensor, {});
    }
    for (size_t i = 0; i < replay_.checked.size(); ++i) {
      const LogEntry& check = log_[checks_[i]];
      if (replay_.checked[i].defined() && !replay_.failed.empty())
        session.Check(check.context, replay_.checked[i], check.role, {});
    }
    if (reruns) tracer.Drain();
    if (const FailedCheck* weight = SpoiltWeight()) {
      weights_spoilt_ = true;
      if (rerun.flaw.empty())
        rerun.flaw = "the ops of its CUDA graph do not account for the value";
      if (tracer.damage_count() == damage_before)
        ReportUnexplained(*weight, tracer.step(), log_, rerun, &tracer);
    }
    replay_ = {};
  });
}

}  // namespace nanhound
