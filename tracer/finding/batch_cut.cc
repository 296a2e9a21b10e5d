#include "tracer/finding/batch_cut.h"

#include <functional>
#include <utility>

#include "absl/algorithm/container.h"

namespace nanhound {
namespace {

bool Contains(const Box& outer, const Box& inner) {
  return absl::c_equal(outer, inner, std::mem_fn(&IndexRange::Contains));
}

}  // namespace

OperandList BatchCut::CutWriters(const Operand& input) const {
  OperandList writers;
  if (!input.value) return writers;
  ForEachWrite(*input.value, [&](const Value& write) {
    const auto writer = cut_writers_.find(&write);
    if (writer != cut_writers_.end()) writers.push_back(writer->second);
  });
  return writers;
}

std::optional<LabelRanges> BatchCut::RangesAfter(
    const OpDims& op, const SliceChoice& choice) const {
  LabelRanges ranges;
  for (const Operand* input : op.inputs()) {
    for (const Operand* writer : CutWriters(*input)) {
      const std::optional<Box> box =
          BoxWithin(*writer, choice.BoxOf(*writer), *input);
      if (!box) return std::nullopt;
      for (size_t dim = 0; dim < box->size(); ++dim) {
        const IndexRange& given = (*box)[dim];
        if (given.size() == input->sizes()[dim]) continue;
        const int label = op.LabelOf(*input, dim);
        IndexRange& range = ranges.try_emplace(label, given).first->second;
        range = range.Overlap(given);
        if (label == kNoLabel || range.size() <= 0) return std::nullopt;
      }
    }
  }
  return ranges;
}

std::optional<Box> BatchCut::ReadBox(const Operand& output,
                                     const SliceChoice& choice) const {
  std::optional<Box> hull;
  const auto readers = readers_.find(output.value.get());
  if (readers == readers_.end()) return hull;
  for (const Operand* reader : readers->second) {
    const std::optional<Box> box =
        BoxAround(*reader, choice.BoxOf(*reader), output);
    if (!box) continue;
    if (!hull) hull = box;
    for (size_t dim = 0; dim < box->size(); ++dim) {
      (*hull)[dim] = (*hull)[dim].Hull((*box)[dim]);
    }
  }
  return hull;
}

bool BatchCut::IsRead(const OpDims& op, const SliceChoice& choice) const {
  return absl::c_any_of(op.outputs(), [&](const Operand* output) {
    return ReadBox(*output, choice).has_value();
  });
}

std::optional<LabelRanges> BatchCut::RangesBefore(
    const OpDims& op, const SliceChoice& choice) const {
  if (choice.boxes.empty()) return LabelRanges();
  // A label is cut only if every output that is read has it.
  std::optional<LabelRanges> common;
  for (const Operand* output : op.outputs()) {
    const std::optional<Box> box = ReadBox(*output, choice);
    if (!box) continue;
    LabelRanges own;
    for (size_t dim = 0; dim < box->size() && !op.samples_interact(); ++dim) {
      const int label = op.LabelOf(*output, dim);
      if (label == kNoLabel || (common && !common->contains(label))) continue;
      const IndexRange range =
          common ? common->at(label).Hull((*box)[dim]) : (*box)[dim];
      if (range.size() < output->sizes()[dim]) own[label] = range;
    }
    common = std::move(own);
  }
  LabelRanges ranges = std::move(common).value_or(LabelRanges());
  for (const Operand* input : op.inputs()) {
    for (const Operand* writer : CutWriters(*input)) {
      const std::optional<Box> needed =
          BoxAround(*input, op.BoxOf(*input, ranges), *writer);
      if (needed && !Contains(choice.BoxOf(*writer), *needed)) {
        return std::nullopt;
      }
    }
  }
  return ranges;
}

void BatchCut::Add(const OpDims& op, const LabelRanges& ranges,
                   SliceChoice* choice) {
  const auto note_box = [&](const Operand* operand) {
    Box box = op.BoxOf(*operand, ranges);
    if (box == WholeBox(*operand)) return false;
    choice->boxes[operand] = std::move(box);
    return true;
  };
  for (const Operand* input : op.inputs()) {
    note_box(input);
    if (!input->value) continue;
    ForEachWrite(*input->value, [&](const Value& write) {
      readers_[&write].push_back(input);
    });
  }
  for (const Operand* output : op.outputs()) {
    if (note_box(output)) cut_writers_[output->value.get()] = output;
    if (!op.IsExact(*output, ranges)) choice->partial.insert(output);
  }
}

}  // namespace nanhound
