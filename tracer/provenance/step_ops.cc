#include "tracer/provenance/step_ops.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "tracer/provenance/birth_ops.h"

namespace nanhound {
namespace {

bool ReplayComputes(const Operand& operand, int64_t step) {
  if (!operand.value || !operand.value->is_float) return false;
  const Value& value = *operand.value;
  bool all = value.entry == ValueSource::kComputed || value.covered_by_writes;
  ForEachWrite(value, [&](const Value& write) {
    const Shared<Op> producer = write.producer.lock();
    all &= write.step == step && producer && CanReplay(*producer);
  });
  return all;
}

void DropComputedData(Op& op) {
  for (auto* operands : {&op.inputs, &op.outputs}) {
    for (Operand& operand : *operands) {
      if (ReplayComputes(operand, op.context.step)) operand.version = nullptr;
    }
  }
  op.pins.clear();
  op.pin_depth = std::numeric_limits<uint8_t>::max();
}

}  // namespace

bool CanReplay(const Op& op) {
  return !op.partly_traced && !op.kind()->is_triton &&
         (!op.random || op.kind()->info.Has(OpFact::kReturnsDropoutMask));
}

void StepOps::Keep(const Shared<Op>& op) {
  if (std::exchange(step_, op->context.step) != op->context.step ||
      bare_.size() + with_data_.size() >= kMaxOpsOfWholeStep) {
    Clear();
  }
  if (op.use_count() > 1) return with_data_.push_back(op);
  DropComputedData(*op);
  bare_.push_back(op);
}

bool StepOps::DropComputed() {
  const size_t before = bare_.size();
  // Later ops pin earlier ones.
  for (auto op = with_data_.rbegin(); op != with_data_.rend(); ++op) {
    if (op->use_count() > 1) continue;
    DropComputedData(**op);
    bare_.push_back(std::move(*op));
  }
  std::erase(with_data_, nullptr);
  return bare_.size() > before;
}

bool StepOps::Clear() {
  const bool held = !bare_.empty() || !with_data_.empty();
  bare_.clear();
  with_data_.clear();
  return held;
}

}  // namespace nanhound
