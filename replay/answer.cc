#include "replay/answer.h"

#include <vector>

#include "absl/strings/str_cat.h"

namespace nanhound::replay {
namespace {

using google::protobuf::RepeatedPtrField;

void AddResults(const std::vector<RunResult>& runs, size_t op,
                RepeatedPtrField<pb::OpResult>* results) {
  for (const RunResult& run : runs) {
    const bool raised = op == run.ops.size() && run.failure;
    if (op >= run.ops.size() && !raised) continue;
    pb::OpResult& result = *results->Add();
    result.set_run(run.name);
    if (raised) {
      result.set_error(run.failure->message);
      continue;
    }
    const Stats& stats = run.ops[op];
    result.set_dtype(stats.dtype);
    result.set_relative_error(stats.relative_error);
    result.set_flushed_to_zero(stats.flushed_to_zero);
    pb::Census& census = *result.mutable_census();
    census.set_max_abs(stats.max_abs);
    census.set_nan(stats.nan);
    census.set_pos_inf(stats.pos_inf);
    census.set_neg_inf(stats.neg_inf);
  }
}

void AddOperands(const std::vector<ElementComparison::Number>& numbers,
                 RepeatedPtrField<pb::Element::Operand>* operands) {
  for (const ElementComparison::Number& number : numbers) {
    pb::Element::Operand& operand = *operands->Add();
    operand.set_name(number.name);
    operand.set_value(number.value);
  }
}

pb::OriginAlone OriginMessage(const OriginCheck& check) {
  pb::OriginAlone alone;
  alone.set_skipped(check.skipped);
  alone.set_reproduced(check.mismatch.empty());
  alone.set_bit_exact(check.bit_exact);
  if (check.error_from_recording) {
    alone.set_error_from_recording(*check.error_from_recording);
  }
  AddResults(check.runs, 0, alone.mutable_results());
  alone.set_compared(check.compared);
  alone.mutable_sizes()->Add(check.sizes.begin(), check.sizes.end());
  alone.set_elements(check.elements);
  alone.set_diverging(check.diverging);
  for (const ElementComparison& element : check.examples) {
    pb::OriginAlone::Example& example = *alone.add_examples();
    example.mutable_index()->Add(element.index.begin(), element.index.end());
    AddOperands(element.inputs, example.mutable_inputs());
    AddOperands(element.results, example.mutable_results());
    example.set_error(element.error);
  }
  return alone;
}

}  // namespace

pb::Replay ReplayMessage(const pb::Slice& slice, const Diagnosis& diagnosis) {
  pb::Replay replay;
  replay.set_reproduced(diagnosis.reproduced());
  if (diagnosis.fp32_cures) replay.set_fp32_cures(*diagnosis.fp32_cures);
  if (diagnosis.bf16_suffices) {
    replay.set_bf16_suffices(*diagnosis.bf16_suffices);
  }
  replay.set_verdict(absl::StrCat(VerdictName(diagnosis.verdict)));
  replay.set_reason(diagnosis.reason);
  replay.set_device(diagnosis.device);
  replay.set_device_differs(diagnosis.device_differs);
  for (const RunResult& run : diagnosis.runs) replay.add_runs(run.name);
  for (int op = 0; op < slice.ops_size(); ++op) {
    pb::Replay::Row& row = *replay.add_rows();
    *row.mutable_site() = slice.ops(op).site();
    AddResults(diagnosis.runs, op, row.mutable_results());
  }
  replay.set_origin(slice.origin());
  if (diagnosis.divergence) replay.set_divergence(*diagnosis.divergence);
  *replay.mutable_origin_alone() = OriginMessage(diagnosis.origin);
  *replay.mutable_cuts() = slice.cuts();
  for (const std::string& note : diagnosis.notes) replay.add_notes(note);
  *replay.mutable_remedies() = diagnosis.remedies;
  return replay;
}

}  // namespace nanhound::replay
