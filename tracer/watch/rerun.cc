#include "tracer/watch/rerun.h"

#include <algorithm>
#include <exception>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "tracer/ops/rng_state.h"
#include "tracer/step_log/step_checks.h"
#include "tracer/watch/peers.h"
#include "tracer/watch/rerun_memory.h"

namespace nanhound {
namespace {

// On the CPU, an op raises where on a GPU it would assert.
bool RaisesOnHost(const OpInfo& info, Stack stack) {
  for (c10::IValue& value : stack) {
    value = value.isGenerator()
                ? c10::IValue()
                : MapTensors(value, [](const at::Tensor& tensor) {
                    return tensor.to(c10::kCPU, false, /*copy=*/true);
                  });
  }
  const BorrowedGenerator generator(stack, GeneratorState(stack));
  try {
    info.Call(&stack);
  } catch (const c10::NotImplementedError&) {
    return false;
  } catch (const std::exception&) {
    return true;
  }
  return false;
}

void WaitForWork(Arguments results) {
  for (const c10::IValue& result : results) {
    if (result.isCustomClass()) result.toCustomClass<c10d::Work>()->wait();
  }
}

class Rerunner {
 public:
  Rerunner(const StepLog& log, const RerunRequest& request, Scanners* scanners,
           Tracer* tracer)
      : log_(log),
        request_(request),
        scanners_(scanners),
        tracer_(tracer),
        memory_(log, request.end, tracer),
        left_out_(log.storages().size(), kNone) {}

  RerunResult Run() && {
    for (uint32_t entry = 0; entry < request_.end && !tracer_->ended();
         ++entry) {
      if (!TryEntry(entry)) memory_.LoseWritesOf(entry);
      memory_.Retire(entry, [&](StorageId id, const c10::Storage& storage) {
        if (!halted_) Compare(log_.storages()[id], storage);
      });
    }
    if (memory_.lacked_input())
      NoteFlaw("the log could not keep all of the step's inputs");
    return std::move(result_);
  }

 private:
  void NoteFlaw(absl::string_view flaw) {
    if (result_.flaw.empty()) result_.flaw = std::string{flaw};
  }

  // From here on the log's shapes and indices may not fit the rerun's values.
  bool Halt(uint32_t entry, absl::string_view how) {
    NoteFlaw(absl::StrCat("in the rerun, ",
                          log_[entry].context.own.op->info.name(), " ", how));
    halted_ = true;
    return false;
  }

  bool TryEntry(uint32_t entry) {
    for (;;) {
      try {
        return RunEntry(entry);
      } catch (const std::exception& error) {
        if (IsOutOfMemory(error) && MakeRoom(entry)) continue;
        const absl::string_view message = error.what();
        NoteFlaw(IsOutOfMemory(error)
                     ? "there was no memory for a rerun"
                     : absl::StrCat("the rerun raised an error (",
                                    message.substr(0, message.find('\n')),
                                    ")"));
        halted_ = true;
        return false;
      }
    }
  }

  bool MakeRoom(uint32_t entry) {
    try {
      TracedCall none;
      // The tracer's window is the evidence, so it goes last.
      const bool spilt = memory_.Spill(entry);
      return spilt || tracer_->ReleaseForRetry(none);
    } catch (const std::exception&) {
      return false;
    }
  }

  bool RunEntry(uint32_t entry) {
    const LogEntry& logged = log_[entry];
    if (logged.type == LogEntry::Type::kOp &&
        logged.context.own.op->info.type() == OpInfo::Type::kCollective) {
      return RunCollective(entry);
    }
    if (logged.type == LogEntry::Type::kFailedOp) return RepeatFailure(entry);
    if (halted_) return false;
    if (logged.type == LogEntry::Type::kOp) return RunOp(entry);
    const LoggedTensors tensors = log_.ArgumentsOf(entry);
    const at::Tensor tensor = memory_.Get(tensors[0]);
    if (!tensor.defined()) return false;
    if (logged.type == LogEntry::Type::kRole) {
      tracer_->SetRole(tensor, logged.role);
    } else {
      Check(entry, tensor,
            tensors.size() > 1 ? memory_.Get(tensors[1]) : at::Tensor());
    }
    return true;
  }

  // Nothing if one of them is lost.
  std::optional<Stack> ArgumentsOf(uint32_t entry) {
    bool whole = !halted_;
    Stack stack = log_.StackOf(entry, [&](const LoggedTensor& logged) {
      at::Tensor tensor = whole ? memory_.Get(logged) : at::Tensor();
      whole = tensor.defined();
      return tensor;
    });
    return whole ? std::optional(std::move(stack)) : std::nullopt;
  }

  TracedCall CallOf(uint32_t entry, Arguments arguments) const {
    const LogEntry& logged = log_[entry];
    return {.context = logged.context,
            .arguments = arguments,
            .activity = logged.activity,
            .promoted = logged.promoted,
            .autocast_enabled = logged.autocast_enabled};
  }

  // A rerun that departs from the program must not destroy its CUDA context.
  bool WouldAssert(uint32_t entry, const Stack& arguments) {
    const OpTraits& kind = *log_[entry].context.own.op;
    // A custom op or a compiled graph may have no kernel that suits the host.
    if (kind.asserts == Asserts::kNever || !kind.info.is_aten() ||
        absl::c_all_of(log_.ArgumentsOf(entry), [](const LoggedTensor& in) {
          return in.device.is_cpu();
        })) {
      return false;
    }
    if (kind.asserts != Asserts::kOnIndices)
      return RaisesOnHost(kind.info, arguments);
    TracedCall call = CallOf(entry, arguments);
    const bool asserts = tracer_->Guard(call, /*wait=*/true);
    tracer_->Discard(call);
    return asserts;
  }

  bool RunOp(uint32_t entry) {
    const std::optional<Stack> arguments = ArgumentsOf(entry);
    if (!arguments) return false;
    if (WouldAssert(entry, *arguments))
      return Halt(entry, "got values that it rejects");
    const c10::IValue state = log_.ExtraOf(entry);
    const BorrowedGenerator generator(
        state.isNone() ? Stack() : *arguments,
        state.isNone() ? at::Tensor() : state.toTensor());
    const bool is_graph = log_[entry].context.own.op->is_graph;
    const Stack stack =
        is_graph ? RunGraph(entry, *arguments) : RunTraced(entry, *arguments);
    MarkWrites(entry, LeftOutBehind(entry));
    // Its results were not logged, and are inputs of the step instead.
    if (is_graph && log_.ResultsOf(entry).empty()) return true;

    const std::vector<at::Tensor> results = TensorsOf(stack);
    const LoggedTensors logged = log_.ResultsOf(entry);
    bool same = results.size() == logged.size();
    for (size_t i = 0; same && i < results.size(); ++i) {
      same = WithValuesOf(results[i], [&](const at::Tensor& result) {
        return memory_.Put(logged[i], result);
      });
    }
    return same || Halt(entry, "gave a result of another shape");
  }

  Stack RunTraced(uint32_t entry, const Stack& arguments) {
    TracedCall call = CallOf(entry, arguments);
    const absl::Cleanup discard = [&] { tracer_->Discard(call); };
    tracer_->Begin(call);
    Stack stack = arguments;
    const OpInfo& info = call.kind().info;
    if (call.promoted) {
      tracer_->fixer()->Run(info, &stack,
                            [&](Stack* wide) { info.Call(wide); });
    } else {
      info.Call(&stack);
    }
    WaitForDownload(entry);
    tracer_->End(call, stack);
    return stack;
  }

  // The op's kernel is in the Python package, which shows the tracer the rest.
  Stack RunGraph(uint32_t entry, Stack stack) {
    ThreadState& thread = ThisThread();
    const std::optional<GraphCall> outer =
        std::exchange(thread.graph, GraphCall{log_[entry].context});
    const absl::Cleanup leave = [&] { thread.graph = outer; };
    const RunningOp visible(&thread, 0);
    log_[entry].context.own.op->info.Call(&stack);
    return stack;
  }

  uint32_t LeftOutBehind(uint32_t entry) const {
    uint32_t collective = kNone;
    for (const LoggedTensor& argument : log_.ArgumentsOf(entry)) {
      if (argument.storage != kNone)
        collective = std::min(collective, left_out_[argument.storage]);
    }
    return collective;
  }

  void MarkWrites(uint32_t entry, uint32_t collective) {
    ForEachStored(log_, entry, [&](const LoggedTensor& tensor) {
      if (tensor.written) left_out_[tensor.storage] = collective;
    });
  }

  // The program waited for a non-blocking one in a way that is not logged.
  void WaitForDownload(uint32_t entry) const {
    if (!log_[entry].context.own.op->copies) return;
    for (const LoggedTensor& argument : log_.ArgumentsOf(entry)) {
      const auto results = log_.ResultsOf(entry);
      if (!results.empty() && results[0].device.is_cpu()) {
        Synchronize(argument.device, CurrentStream(argument.device))
            .IgnoreError();
      }
    }
  }

  bool RunCollective(uint32_t entry) {
    const OpInfo& info = log_[entry].context.own.op->info;
    std::optional<Stack> arguments = ArgumentsOf(entry);
    if (!request_.with_peers) {
      if (!CanLeaveOut(log_[entry])) {
        NoteFlaw(absl::StrCat("it needs ", info.name(),
                              ", and the other ranks did not join in"));
        return false;
      }
      if (info.Has(OpFact::kReducesInPlace)) MarkWrites(entry, entry);
      return arguments.has_value();
    }
    if (!arguments) {
      // The peers are waiting in it.
      Stack zeros = log_.StackOf(entry, [&](const LoggedTensor& logged) {
        return memory_.Zeros(logged);
      });
      info.Call(&zeros);
      WaitForWork(zeros);
      return false;
    }
    TracedCall call = CallOf(entry, *arguments);
    const absl::Cleanup discard = [&] { tracer_->Discard(call); };
    tracer_->Begin(call);
    Stack stack = *arguments;
    info.Call(&stack);
    WaitForWork(stack);
    tracer_->End(call, stack);
    return true;
  }

  bool RepeatFailure(uint32_t entry) {
    const Stack arguments = ArgumentsOf(entry).value_or(Stack());
    TracedCall call = CallOf(entry, arguments);
    tracer_->Fail(call, log_.ExtraOf(entry).toStringRef());
    return true;
  }

  void Check(uint32_t entry, const at::Tensor& tensor,
             const at::Tensor& replaced) {
    const LogEntry& logged = log_[entry];
    const absl::StatusOr<Census> census = CensusOf(tensor, scanners_);
    const bool fails = census.ok() && !census->clean();
    const bool failed = request_.failed_checks.contains(entry);
    if (fails && failed) result_.failed_again.insert(entry);
    if (failed)
      result_.collective = std::min(result_.collective, LeftOutBehind(entry));
    // Gradients are checked again once the tracer has the program's. And what
    // only the rerun gets wrong has done no damage.
    if (!logged.role.gradient &&
        (failed || !fails || logged.role.type == pb::Damage::ESCAPE)) {
      tracer_->Check(logged.context, tensor, logged.role, replaced);
    }
  }

  void HandOver(const c10::Storage& storage, const c10::Storage& programs) {
    tracer_->HandOver(storage, programs);
    result_.handed_over.insert(programs.unsafeGetStorageImpl());
  }

  // With the program's storage, if that is still there.
  void Compare(const LoggedStorage& logged, const c10::Storage& storage) {
    const c10::Storage programs = logged.Live();
    if (!programs || programs.nbytes() == 0) return;
    const bool goes_on = request_.end == log_.size();
    // A copy of an input may have been given a chain as it was read.
    if (logged.last_writer == kNone && logged.input && goes_on)
      HandOver(storage, programs);
    if (logged.last_writer >= request_.end) return;
    const auto is_finite = [&](const c10::Storage& whose) {
      const absl::StatusOr<Census> census =
          CensusOf(ElementsOf(whose, logged.dtype), scanners_);
      return !census.ok() || census->clean();
    };
    const bool was_finite = is_finite(programs);
    if (was_finite == is_finite(storage)) {
      if (goes_on) HandOver(storage, programs);
    } else if (!was_finite && logged.allocation == kNone &&
               !log_[logged.last_writer].context.own.op->info.has_scratch()) {
      result_.first_difference =
          std::min(result_.first_difference, logged.last_writer);
    }
  }

  const StepLog& log_;
  const RerunRequest& request_;
  Scanners* const scanners_;
  Tracer* const tracer_;
  RerunMemory memory_;
  // By storage: a collective that was left out, and that it depends on.
  std::vector<uint32_t> left_out_;
  RerunResult result_;
  bool halted_ = false;
};

}  // namespace

RerunResult RerunLog(const StepLog& log, const RerunRequest& request,
                     Scanners* scanners, Tracer* tracer) {
  return Rerunner(log, request, scanners, tracer).Run();
}

}  // namespace nanhound
