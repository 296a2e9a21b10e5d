#include "tracer/finding/slice_choice.h"

namespace nanhound {

bool SliceChoice::Has(const Op& op, int position) const {
  const auto member = members.find(op.sequence);
  return member != members.end() &&
         (position < 0 || member->second.positions.empty() ||
          member->second.positions.contains(position));
}

bool SliceChoice::Computes(const Value& write) const {
  const Shared<Op> op = write.producer.lock();
  return op && Has(*op, op->PositionOf(op->outputs[write.output]));
}

bool SliceChoice::ComputesAll(const Value& value) const {
  bool all = value.entry == ValueSource::kComputed || value.covered_by_writes;
  ForEachWrite(value, [&](const Value& write) { all &= Computes(write); });
  return all;
}

Box SliceChoice::BoxOf(const Operand& operand) const {
  const auto box = boxes.find(&operand);
  return box == boxes.end() ? WholeBox(operand) : box->second;
}

}  // namespace nanhound
