#include "tracer/provenance/birth_kind.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/isfinite.h>

#include <algorithm>
#include <cmath>
#include <exception>
#include <limits>

#include "tracer/ops/promoter.h"
#include "tracer/tape/storage_version.h"
#include "tracer/tape/tape.h"

namespace nanhound {
namespace {

// In a dtype that every op below supports.
at::Tensor Workable(const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kComplexHalf) {
    return tensor.to(at::kComplexFloat);
  }
  return c10::isFloat8Type(tensor.scalar_type()) ? tensor.to(at::kFloat)
                                                 : tensor;
}

at::Tensor NonFinite(const at::Tensor& tensor) {
  return at::isfinite(Workable(tensor)).logical_not();
}

bool IsFinite(const at::Tensor& tensor) {
  return !NonFinite(tensor).any().item<bool>();
}

// Of a complex element, the part that is worse.
double ValueAt(at::Tensor tensor, const pb::Element& element) {
  for (const int64_t index : element.index()) tensor = tensor.select(0, index);
  const auto value = Workable(tensor).item().toComplexDouble();
  return std::isfinite(value.real()) && value.imag() != 0 ? value.imag()
                                                          : value.real();
}

std::optional<pb::Element> FirstBadElement(const at::Tensor& tensor,
                                           NonFiniteClass born) {
  const at::Tensor values = Workable(tensor);
  at::Tensor bad = born == kNan ? values.isnan() : values.isinf();
  // An infinity of the other sign may only have been passed on.
  if (born != kNan && !values.is_complex()) {
    bad.logical_and_(born == kPosInf ? values.gt(0) : values.lt(0));
  }
  bad = bad.reshape({-1});
  int64_t position = bad.view(at::kByte).argmax().item<int64_t>();
  if (!bad[position].item<bool>()) return std::nullopt;
  pb::Element element;
  element.mutable_index()->Resize(tensor.dim(), 0);
  for (int64_t dim = tensor.dim() - 1; dim >= 0; --dim) {
    element.set_index(dim, position % tensor.size(dim));
    position /= tensor.size(dim);
  }
  for (const int64_t size : tensor.sizes()) element.add_sizes(size);
  element.set_bad(NonFinite(values).count_nonzero().item<int64_t>());
  element.set_value(ValueAt(values, element));
  return element;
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

std::optional<ForeignLaunch> Writer(const Operand& operand, uint64_t after,
                                    uint64_t before) {
  // A kernel is usually given the start of the storage, not of the view.
  const Extent& extent = operand.value->region.extent;
  const auto first = reinterpret_cast<int64_t>(operand.address);
  return LaunchLog::Get().LastToTouch(
      {first - extent.begin, first + extent.bytes()}, after, before);
}

void BlameOutside(const Birth& birth, std::optional<ForeignLaunch> launch,
                  BirthKind* diagnosis) {
  diagnosis->outside_dispatcher = true;
  diagnosis->launch = std::move(launch);
  diagnosis->kind = birth.infinite() ? pb::KIND_INF : pb::KIND_NAN;
}

void DiagnoseInput(const Birth& birth, const Op& op, BirthKind* diagnosis) {
  const Operand& input = op.inputs[birth.operand];
  if (birth.entry != ValueSource::kReceived) {
    if (auto launch = Writer(input, 0, op.sequence)) {
      BlameOutside(birth, std::move(launch), diagnosis);
    }
  }
  if (const auto tensor = Restore(input); tensor.ok()) {
    diagnosis->element = FirstBadElement(*tensor, birth.born);
  }
}

// Scans come late, and see what a kernel outside the dispatcher wrote
// meanwhile. So a birth is believed only if the op's inputs and its result bear
// it out.
bool WasWrittenOutside(const Birth& birth, const Op& op, BirthKind* diagnosis) {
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
      BlameOutside(birth, Writer(input, 0, op.sequence), diagnosis);
      return true;
    }
  }
  if (op.promoted) return false;
  auto launch =
      Writer(output, op.sequence, std::numeric_limits<uint64_t>::max());
  if (reads_floats && !op.kind()->repeatable && !launch) return false;
  const auto again = Rerun(op, birth.operand, std::nullopt);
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
  diagnosis->element = FirstBadElement(*tensor, birth.born);
  if (WasWrittenOutside(birth, op, diagnosis) || !diagnosis->element) return;
  pb::Element& element = *diagnosis->element;
  element.set_inputs_finite(std::none_of(
      op.inputs.begin(), op.inputs.end(), [&](const Operand& input) {
        return input.value && input.value->dirty() &&
               op.Joins(input, op.PositionOf(output));
      }));
  if (op.kind()->info.is_pointwise() || op.kind()->copies) {
    AddOperands(op, output, &element);
  }

  auto wide = Rerun(op, birth.operand, at::kDouble);
  if (!wide.ok()) wide = Rerun(op, birth.operand, at::kFloat);
  if (!wide.ok() || wide->sizes() != tensor->sizes()) return;
  const double truth = ValueAt(*wide, element);
  element.set_true_value(truth);
  if (std::isfinite(truth)) {
    // NaN can come of an overflow too: inside the op, or in a dtype with no
    // Inf.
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
