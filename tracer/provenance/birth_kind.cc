#include "tracer/provenance/birth_kind.h"

#include <ATen/ExpandUtils.h>

#include <algorithm>
#include <cmath>
#include <exception>
#include <limits>

#include "absl/algorithm/container.h"
#include "tracer/provenance/bad_elements.h"
#include "tracer/tape/op_part.h"
#include "tracer/tape/restore.h"
#include "tracer/tape/tape.h"

namespace nanhound {
namespace {

// An op that reads and writes more than this is run again only on a part of its
// batch, since in fp64 it would take several times the memory.
constexpr int64_t kLargestRerunBytes = 32 << 20;

// The op, or as little of it as gives one element of one output.
struct OpAroundElement {
  Shared<Op> op;
  size_t output = 0;
  pb::Element element;  // With its index in that part.
  bool whole = true;
};

int64_t BytesOf(const Op& op) {
  int64_t bytes = 0;
  for (const Operand& input : op.inputs) bytes += input.bytes();
  for (const Operand& output : op.outputs) bytes += output.bytes();
  return bytes;
}

OpAroundElement Around(const Op& op, const Operand& output,
                       const std::optional<pb::Element>& element) {
  const OpDims dims(op, op.PositionOf(output));
  OpAroundElement around{
      .op = dims.Narrowed({}),
      .output = static_cast<size_t>(absl::c_find(dims.outputs(), &output) -
                                    dims.outputs().begin())};
  if (!element) return around;
  around.element = *element;
  for (const LabelRanges& ranges :
       ShrinkingRanges(dims, output, element->index())) {
    if (BytesOf(*around.op) <= kLargestRerunBytes) break;
    around.op = dims.Narrowed(ranges);
    around.whole = false;
    const Box box = dims.BoxOf(output, ranges);
    for (int dim = 0; dim < element->index_size(); ++dim) {
      around.element.set_index(dim, element->index(dim) - box[dim].begin);
    }
  }
  return around;
}

void AddOperands(const Op& op, const Operand& output, pb::Element* element) {
  const int position = op.PositionOf(output);
  const Stack arguments = RebuildArguments(
      op, position < 0 ? std::vector<int>() : std::vector{position},
      [](const Operand& input) {
        return input.value ? c10::IValue(Restore(input).value_or(at::Tensor()))
                           : c10::IValue();
      });
  const auto& schema = op.kind()->info.schema().arguments();
  for (size_t i = 0; i < arguments.size(); ++i) {
    c10::IValue argument = arguments[i];
    if (argument.isList() && argument.toListRef().size() == 1) {
      argument = c10::IValue(argument.toListRef()[0]);
    }
    std::optional<double> value;
    if (argument.isTensor() && argument.toTensor().defined() &&
        at::is_expandable_to(argument.toTensor().sizes(), output.sizes())) {
      value = ValueAt(argument.toTensor().expand(output.sizes()), *element);
    } else if ((argument.isDouble() || argument.isInt()) &&
               !op.kind()->copies) {
      const bool is_default = schema[i].default_value() == argument;
      if (!is_default) value = argument.toScalar().toDouble();
    }
    if (!value) continue;
    pb::Element::Operand* operand = element->add_operands();
    operand->set_name(schema[i].name());
    operand->set_value(*value);
  }
}

// The last kernel outside any op that was given the operand before this place
// on the tape. One that ran before the op that made the value does not count.
std::optional<ForeignLaunch> Writer(const Operand& operand, uint64_t before) {
  const Shared<Op> producer = operand.value->entry == ValueSource::kComputed
                                  ? operand.value->producer.lock()
                                  : nullptr;
  const uint64_t after = producer ? producer->sequence : 0;
  // A kernel is usually given the start of the storage, not of the view.
  const Extent& extent = operand.value->region.extent;
  const auto first = reinterpret_cast<int64_t>(operand.address);
  return LaunchLog::Get().LastToTouch(
      {first - extent.begin, first + extent.bytes()}, after, before);
}

void BlameOutside(const Birth& birth, std::optional<ForeignLaunch> launch,
                  BirthKind* diagnosis) {
  diagnosis->outside_dispatcher = true;
  // With no name, it is not known which of several launches wrote the value.
  if (launch && !launch->kernel->empty()) diagnosis->launch = std::move(launch);
  diagnosis->kind = birth.infinite() ? pb::KIND_INF : pb::KIND_NAN;
}

void FindBadElements(const Birth& birth, const Operand& operand,
                     const at::Tensor& tensor, BirthKind* diagnosis) {
  diagnosis->element = FirstBadElement(tensor, birth.born);
  if (!diagnosis->element) return;
  const auto dims = DimsByStride(operand);
  if (dims.empty()) return diagnosis->bad_boxes.push_back(WholeBox(operand));
  for (const IndexRange& range :
       BadRanges(tensor, static_cast<int64_t>(dims[0]), birth.born)) {
    diagnosis->bad_boxes.emplace_back(WholeBox(operand))[dims[0]] = range;
  }
}

void DiagnoseInput(const Birth& birth, const Op& op, BirthKind* diagnosis) {
  const Operand& input = op.inputs[birth.operand];
  if (birth.entry != ValueSource::kReceived) {
    if (auto launch = Writer(input, op.sequence)) {
      BlameOutside(birth, std::move(launch), diagnosis);
    }
  }
  if (const auto tensor = Restore(input); tensor.ok()) {
    FindBadElements(birth, input, *tensor, diagnosis);
  }
}

// A scan runs some time after its op, so it also sees what a kernel outside the
// dispatcher has written meanwhile. The op is therefore blamed only if its
// inputs are still finite and running it again gives a non-finite result.
bool WasWrittenOutside(const Birth& birth, const Op& op,
                       const OpAroundElement& around, BirthKind* diagnosis) {
  const Operand& output = op.outputs[birth.operand];
  bool reads_floats = false;
  for (const Operand& input : op.inputs) {
    if (!input.value || !input.value->is_float ||
        !op.Joins(input, op.PositionOf(output))) {
      continue;
    }
    reads_floats = true;
    if (input.value->dirty()) continue;
    if (const auto tensor = Restore(input); tensor.ok() && !IsFinite(*tensor)) {
      BlameOutside(birth, Writer(input, op.sequence), diagnosis);
      return true;
    }
  }
  if (op.promoted) return false;
  auto launch = Writer(output, std::numeric_limits<uint64_t>::max());
  // A copy is how the results of a compiled graph are linked to its ops.
  const bool is_link = op.kind()->copies && op.context.compiled_op != 0;
  if (reads_floats && !op.kind()->repeatable && !launch && !is_link)
    return false;
  auto again = Rerun(*around.op, around.output, std::nullopt);
  // A kernel for another shape may round differently, so only the whole op can
  // show that it is not to blame.
  if (!around.whole && again.ok() && IsFinite(*again)) {
    again = Rerun(op, birth.operand, std::nullopt);
  }
  if (!again.ok() || !IsFinite(*again)) return false;
  BlameOutside(birth, std::move(launch), diagnosis);
  return true;
}

bool HasZeroOperand(const pb::Element& element) {
  return std::any_of(element.operands().begin(), element.operands().end(),
                     [](const auto& operand) { return operand.value() == 0; });
}

void DiagnoseOutput(const Birth& birth, const Op& op, BirthKind* diagnosis) {
  const Operand& output = op.outputs[birth.operand];
  const auto tensor = Restore(output);
  if (!tensor.ok()) return;
  FindBadElements(birth, output, *tensor, diagnosis);
  if (diagnosis->outside_dispatcher) return;
  if (op.compiled_graph) return BlameOutside(birth, std::nullopt, diagnosis);
  const OpAroundElement around = Around(op, output, diagnosis->element);
  if (WasWrittenOutside(birth, op, around, diagnosis) || !diagnosis->element)
    return;
  pb::Element& element = *diagnosis->element;
  element.set_inputs_finite(std::none_of(
      op.inputs.begin(), op.inputs.end(), [&](const Operand& input) {
        return (input.opaque || (input.value && input.value->dirty())) &&
               op.Joins(input, op.PositionOf(output));
      }));
  if (!op.has_sparse && (op.kind()->info.is_pointwise() || op.kind()->copies)) {
    AddOperands(op, output, &element);
  }

  auto wide = Rerun(*around.op, around.output, at::kDouble);
  if (!wide.ok() && c10::elementSize(output.dtype) < sizeof(float)) {
    wide = Rerun(*around.op, around.output, at::kFloat);
  }
  if (!wide.ok() ||
      wide->sizes() != around.op->outputs[around.output].sizes()) {
    return;
  }
  const double truth = ValueAt(*wide, around.element);
  element.set_true_value(truth);
  if (std::isfinite(truth)) {
    // An overflow gives NaN if it is inside the op, or the dtype has no Inf.
    const bool too_large =
        !IsFinite(Workable(*wide).to(output.dtype)) ||
        (!birth.constant && !op.kind()->has_poles && element.inputs_finite());
    if (birth.infinite() || too_large) diagnosis->kind = pb::KIND_OVERFLOW;
  } else if (birth.infinite() && op.kind()->outgrows_fp64) {
    diagnosis->kind =
        HasZeroOperand(element) ? pb::KIND_INF : pb::KIND_OVERFLOW;
  } else if (birth.infinite() && output.dtype != at::kDouble) {
    diagnosis->kind = pb::KIND_INF;
  }
  diagnosis->fails_when_wide =
      !std::isfinite(truth) && diagnosis->kind != pb::KIND_OVERFLOW;
}

pb::Kind KindByName(const Birth& birth) {
  if (birth.entry == ValueSource::kNotRerun) return pb::KIND_UNLOCATED;
  if (birth.entry != ValueSource::kComputed ||
      birth.strength == Strength::kConstant) {
    return pb::KIND_BAD_INPUT;
  }
  if (!birth.infinite()) return pb::KIND_NAN;
  return birth.context.own.op->has_poles || birth.strength == Strength::kFlipped
             ? pb::KIND_INF
             : pb::KIND_OVERFLOW;
}

}  // namespace

BirthKind Diagnose(const Birth& birth) {
  BirthKind diagnosis{.kind = KindByName(birth)};
  const Shared<Op> op = birth.op.lock();
  if (birth.by_triton()) BlameOutside(birth, std::nullopt, &diagnosis);
  if (!op) return diagnosis;
  try {
    if (birth.entry == ValueSource::kComputed) {
      DiagnoseOutput(birth, *op, &diagnosis);
    } else {
      DiagnoseInput(birth, *op, &diagnosis);
    }
  } catch (const std::exception&) {
    // Most likely there was no memory for it. What is known so far stands.
  }
  return diagnosis;
}

}  // namespace nanhound
