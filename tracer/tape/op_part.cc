#include "tracer/tape/op_part.h"

#include <algorithm>
#include <functional>
#include <set>

#include "absl/algorithm/container.h"

namespace nanhound {
namespace {

// A sample's length divides a dimension that holds several samples end to end.
// The powers of two serve a size with few divisors.
std::set<int64_t, std::greater<>> ShorterLengths(int64_t size) {
  std::set<int64_t, std::greater<>> lengths;
  for (int64_t divisor = 2; divisor * divisor <= size; ++divisor) {
    if (size % divisor == 0) lengths.insert({divisor, size / divisor});
  }
  for (int64_t power = 1; power < size; power *= 2) lengths.insert(power);
  return lengths;
}

}  // namespace

OperandList JoinedOperands(const Op& op, const PoolVector<Operand>& operands,
                           int position) {
  const bool parallel = position >= 0 && op.kind()->info.is_foreach();
  OperandList joined;
  for (auto first = operands.begin(); first != operands.end();) {
    if (!parallel || first->position < 0) {
      joined.push_back(&*first++);
      continue;
    }
    const auto end =
        std::partition_point(first, operands.end(), [&](const Operand& other) {
          return other.slot == first->slot && other.in_place == first->in_place;
        });
    first = std::partition_point(first, end, [&](const Operand& other) {
      return other.position < position;
    });
    while (first != end && first->position == position) {
      joined.push_back(&*first++);
    }
    first = end;
  }
  return joined;
}

OpDims::OpDims(const Op& op, int position)
    : op_(&op),
      inputs_(JoinedOperands(op, op.inputs, position)),
      outputs_(JoinedOperands(op, op.outputs, position)) {
  std::vector<TensorShape> tensors;
  for (const OperandList* operands : {&inputs_, &outputs_}) {
    for (const Operand* operand : *operands) {
      tensors.push_back({operand->sizes(), operand->dtype, operand->slot,
                         operand->position,
                         operands == &outputs_ && !operand->in_place});
    }
  }
  const OpInfo& info = op.kind()->info;
  // The tensors at different positions of parallel lists have nothing in
  // common.
  const bool has_lists = absl::c_any_of(
      inputs_, [](const Operand* input) { return input->position > 0; });
  if (op.partly_traced || (position < 0 && has_lists &&
                           (info.is_foreach() || info.is_pointwise()))) {
    return;
  }
  const Arguments arguments(op.arguments.data(), op.arguments.size());
  labels_ = LabelDims(info, arguments, tensors);
  lookup_ = LookupOf(info, arguments, tensors);
}

int OpDims::LabelOf(const Operand& operand, size_t dim) const {
  if (labels_.of_tensor.empty()) return kNoLabel;
  size_t index = absl::c_find(inputs_, &operand) - inputs_.begin();
  if (index == inputs_.size()) {
    index += absl::c_find(outputs_, &operand) - outputs_.begin();
  }
  return labels_.of_tensor[index][dim];
}

Box OpDims::BoxOf(const Operand& operand, const LabelRanges& ranges) const {
  Box box = WholeBox(operand);
  for (size_t dim = 0; dim < box.size() && !ranges.empty(); ++dim) {
    const auto range = ranges.find(LabelOf(operand, dim));
    if (range != ranges.end()) box[dim] = range->second;
  }
  return box;
}

bool OpDims::IsExact(const Operand& output, const LabelRanges& ranges) const {
  if (ranges.empty()) return true;
  size_t found = 0;
  for (size_t dim = 0; dim < output.sizes().size(); ++dim) {
    found += ranges.count(LabelOf(output, dim));
  }
  return found == ranges.size() && !samples_interact();
}

Shared<Op> OpDims::Narrowed(const LabelRanges& ranges) const {
  auto part = MakeShared<Op>();
  part->context = op_->context;
  part->arguments = op_->arguments;
  part->random = op_->random;
  part->partly_traced = op_->partly_traced;
  for (const Operand* input : inputs_) {
    part->inputs.push_back(Narrow(*input, BoxOf(*input, ranges)));
  }
  for (const Operand* output : outputs_) {
    part->outputs.push_back(Narrow(*output, BoxOf(*output, ranges)));
  }
  if (!ranges.empty() && !outputs_.empty()) {
    Stack arguments(op_->arguments.begin(), op_->arguments.end());
    ResizeArguments(op_->kind()->info, part->outputs[0].sizes(), &arguments);
    part->arguments.assign(arguments.begin(), arguments.end());
  }
  return part;
}

std::vector<LabelRanges> ShrinkingRanges(const OpDims& dims,
                                         const Operand& operand,
                                         absl::Span<const int64_t> index,
                                         size_t skipped) {
  std::vector<LabelRanges> parts;
  if (dims.samples_interact()) return parts;
  LabelRanges ranges;
  const auto order = DimsByStride(operand);
  for (const size_t dim :
       absl::MakeSpan(order).subspan(std::min(skipped, order.size()))) {
    const int label = dims.LabelOf(operand, dim);
    if (label == kNoLabel) continue;
    const int64_t size = operand.sizes()[dim];
    for (const int64_t length : ShorterLengths(size)) {
      const int64_t begin =
          std::min(index[dim] / length * length, size - length);
      ranges[label] = {begin, begin + length};
      parts.push_back(ranges);
    }
  }
  return parts;
}

}  // namespace nanhound
