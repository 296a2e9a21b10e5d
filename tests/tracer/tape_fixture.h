#ifndef NANHOUND_TESTS_TRACER_TAPE_FIXTURE_H_
#define NANHOUND_TESTS_TRACER_TAPE_FIXTURE_H_

#include <ATen/core/dispatch/Dispatcher.h>
#include <gtest/gtest.h>

#include <optional>
#include <utility>

#include "tracer/base/op_cache.h"
#include "tracer/provenance/taint_tracker.h"
#include "tracer/record/recorder.h"
#include "tracer/record/window.h"

namespace nanhound {

// The tape and the provenance with no hook and no Python: a test runs each op
// through them by hand. Verdicts come late, as on a GPU.
class TapeTest : public testing::Test, public Window::Listener {
 protected:
  // `arguments` are all of the op's. Its results go into `results_`.
  Shared<Op> Record(const char* name, const char* overload,
                    const Stack& arguments) {
    const OpTraits& traits = TraitsOf(
        c10::Dispatcher::singleton().findSchemaOrThrow(name, overload));
    auto op = MakeShared<Op>();
    op->sequence = ++sequence_;
    op->context.own.op = &traits;
    recorder_.RecordArguments(*op, arguments);
    recorder_.PrepareWrites(*op, arguments, /*may_copy=*/true);
    results_ = arguments;
    traits.info.Call(&results_);
    recorder_.RecordOutputs(op, arguments, results_);
    window_.Append(op);
    return op;
  }
  at::Tensor result() const { return results_.front().toTensor(); }

  void OnSettled(const Shared<Op>& op) override { tracker_.Follow(op); }
  bool HoldsSome() const override { return false; }
  bool ReleaseSome() override { return false; }

  Pool pool_;
  const Pool::Scope pooled_{&pool_};
  Ledgers ledgers_;
  Coverage coverage_;
  StorageTable storages_;
  ScanQueue scans_{/*cpu_delay_polls=*/3, &coverage_};
  BirthOpsStore birth_ops_{1 << 20, [](const BirthOps&) {}};
  TaintTracker tracker_{&birth_ops_};
  Window window_{64 << 20, &ledgers_, &scans_, this, &coverage_};
  UndoWriter undo_writer_{&ledgers_, &scans_, &window_, &coverage_};
  Recorder recorder_{&storages_, &undo_writer_, &coverage_};
  Stack results_;
  uint64_t sequence_ = 0;
};

}  // namespace nanhound

#endif  // NANHOUND_TESTS_TRACER_TAPE_FIXTURE_H_
