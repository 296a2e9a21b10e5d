#include "replay/side_by_side.h"

#include <deque>

#include "proto/base/status_macros.h"
#include "replay/measure.h"
#include "tracer/ops/argument_codec.h"

namespace nanhound::replay {
namespace {

// Measures the op that just ran. `reference` is null if that run has failed.
void MeasureOp(const pb::Slice& slice, int op, Execution& run,
               Execution* reference, RunResult* result) {
  const bool is_reference = &run == reference;
  const auto add = [&](int output, Meter& meter) {
    if (is_reference) {
      meter.Add(run.Widened(output), {});
    } else {
      meter.Add(run.Visible(output), reference != nullptr
                                         ? reference->Widened(output)
                                         : at::Tensor());
    }
  };
  Meter meter;
  const int outputs = slice.ops(op).outputs_size();
  for (int output = 0; output < outputs; ++output) add(output, meter);
  Stats& stats = result->ops.emplace_back(meter.stats());
  if (outputs > 0) {
    const c10::ScalarType dtype = run.Visible(0).scalar_type();
    const bool widened =
        is_reference && IsLowPrecision(dtype) && !run.lacks_fp32_kernel();
    stats.dtype = DtypeName(widened ? at::kFloat : dtype);
  }
  if (run.lacks_fp32_kernel()) result->without_fp32_kernel.push_back(op);

  for (int i = 0; i < slice.sinks_size(); ++i) {
    if (std::cmp_not_equal(slice.sinks(i).op(), op)) continue;
    const int output = static_cast<int>(slice.sinks(i).output());
    Meter sink;
    add(output, sink);
    result->sinks[i] = sink.stats();
    result->sinks_fit &=
        Measure(run.Visible(output)).non_finite() == sink.stats().non_finite();
  }
}

}  // namespace

absl::StatusOr<std::vector<RunResult>> RunSideBySide(
    LoadedSlice& loaded, const std::vector<std::string>& what_ifs,
    AfterOp after_op) {
  const pb::Slice& slice = loaded.slice();
  std::deque<Execution> executions;
  std::vector<Execution*> runs;
  std::vector<RunResult> results;
  const auto add = [&](const std::string& name, const PrecisionPlan& plan) {
    runs.push_back(&executions.emplace_back(loaded, plan));
    results.push_back(
        {.name = name, .sinks = std::vector<Stats>(slice.sinks_size())});
  };
  add("recorded", {});
  add("fp32", PrecisionPlan::PromotedFrom(0, slice.ops_size()));
  for (const std::string& what_if : what_ifs)
    add(what_if, {.what_if = what_if});

  for (int op = 0; op < slice.ops_size(); ++op) {
    for (size_t i = 0; i < runs.size(); ++i) {
      if (runs[i] == nullptr) continue;
      NANHOUND_RETURN_IF_ERROR(runs[i]->Prepare());
      NANHOUND_RETURN_IF_ERROR(runs[i]->Run());
      results[i].failure = runs[i]->failure();
      if (results[i].failure) runs[i] = nullptr;
    }
    for (size_t i = 0; i < runs.size(); ++i) {
      if (runs[i] == nullptr) continue;
      MeasureOp(slice, op, *runs[i], runs[kReferenceRun], &results[i]);
    }
    after_op(op, runs);
  }
  return results;
}

}  // namespace nanhound::replay
