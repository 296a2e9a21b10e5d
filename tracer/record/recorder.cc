#include "tracer/record/recorder.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "tracer/base/device.h"
#include "tracer/tape/scan_item.h"
#include "tracer/tape/tensor_facts.h"

namespace nanhound {
namespace {

using State = Value::State;

void Locate(const at::Tensor& tensor, const StorageState& state,
            const Region& region, Operand& operand) {
  operand.storage = state.id();
  operand.borrowed |= state.must_not_hold;
  operand.role = state.RoleOf(region.extent);
  operand.address =
      static_cast<const char*>(StorageOf(tensor).data()) + region.extent.begin;
}

// For a tensor that an op has just allocated. The owner of a pool may unmap it
// while its tensors live, as vLLM does to sleep. And some allocators free a
// block on the stream that made it, which must still exist by then.
void NoteWhoseMemory(const at::Tensor& tensor, StorageState& state) {
  if (!tensor.is_cuda() || !state.version.expired()) return;
  state.must_not_hold |= InUserPool() || OnExternalStream(tensor.device());
}

Shared<Value> NewValue(Region&& region, ValueSource entry,
                       const OpContext& context) {
  auto value = MakeShared<Value>(std::move(region));
  value->entry = entry;
  value->is_float = FormatOf(value->dtype()).has_value();
  value->state = !value->is_float                  ? State::kKnown
                 : entry == ValueSource::kComputed ? State::kOpen
                                                   : State::kLazy;
  value->step = context.step;
  // Whatever appears from nowhere during backward may be a gradient.
  value->gradient = context.phase == pb::BACKWARD;
  value->from_backward = value->gradient && entry == ValueSource::kComputed;
  return value;
}

void AddConstant(const c10::IValue& argument, Census* constants) {
  double number = 0;
  if (argument.isDouble()) {
    number = argument.toDouble();
  } else if (argument.isTensor() && argument.toTensor().defined() &&
             argument.toTensor().scalar_type() == at::kDouble) {
    number = *argument.toTensor().const_data_ptr<double>();
  }
  constants->nan += std::isnan(number) ? 1 : 0;
  constants->pos_inf += number == INFINITY ? 1 : 0;
  constants->neg_inf += number == -INFINITY ? 1 : 0;
}

void NoteIfSparse(const at::Tensor& tensor, Op& op) {
  if (tensor.is_sparse()) op.partly_traced = op.has_sparse = true;
}

// Calls `visit(tensor, input)` for each tensor argument that the op writes.
template <typename Visit>
void ForEachWritten(Op& op, Arguments arguments, Visit&& visit) {
  const OpInfo& info = op.kind()->info;
  auto input = op.inputs.begin();
  for (size_t slot = 0; info.may_write() && slot < arguments.size(); ++slot) {
    if (input == op.inputs.end() || input->slot != slot) continue;
    const bool writes = info.AccessTo(slot, arguments).writes;
    ForEachTensor(arguments[slot], [&](const at::Tensor& tensor, int) {
      if (writes)
        WithValuesOf(tensor,
                     [&](const auto& values) { visit(values, *input); });
      ++input;
    });
  }
}

// Such an output of a copy is filled after the op returns.
bool IsAsynchronousDownload(const Op& op, const Operand& output) {
  if (!output.device.is_cpu() || op.inputs.empty() ||
      op.inputs.back().device.is_cpu()) {
    return false;
  }
  const auto flag = op.kind()->info.Find("non_blocking");
  return flag && op.arguments[*flag].toBool();
}

// Some backends fill a collective's output only as the program waits for it, by
// copying from a buffer of their own.
bool DeliversCollective(const Op& op, const Value* target) {
  if (target == nullptr || target->entry != ValueSource::kReceived)
    return false;
  const Value* source = op.inputs.back().value.get();
  return source && source->entry == ValueSource::kUnseen &&
         source->sources.empty();
}

bool IsUnwritten(const StorageState& state) {
  return state.writes().size() == 1 &&
         state.writes()[0]->entry == ValueSource::kUninitialised;
}

bool MayCarryChain(const Value& value) {
  if (value.state == State::kKnown) return value.dirty();
  return value.entry != ValueSource::kUnseen || !value.sources.empty();
}

// Whether the op itself made the output wider than one of its inputs.
bool Promotes(const Op& op, const Operand& output) {
  return !output.in_place &&
         std::any_of(
             op.inputs.begin(), op.inputs.end(), [&](const Operand& in) {
               return in.dtype != output.dtype &&
                      c10::isFloatingType(in.dtype) && !in.shape.empty() &&
                      c10::elementSize(in.dtype) <
                          c10::elementSize(output.dtype);
             });
}

// Sets what a computed value takes over from the op's inputs.
void Inherit(const Op& op, const Operand& output) {
  Value& value = *output.value;
  value.place = op.context.own.stack != 0 ? op.context.own : op.context.forward;
  value.place.op = op.kind();
  value.dtype_by_autocast = op.context.autocast;
  // Long parallel lists would make this quadratic, and hold one dtype anyway.
  if (op.kind()->info.is_foreach()) return;
  const bool promotes = Promotes(op, output);
  bool reads_floats = false;
  bool gradient = false;
  for (auto input = op.inputs.rbegin(); input != op.inputs.rend(); ++input) {
    if (!input->value) continue;
    const Value& from = *input->value;
    reads_floats |= from.is_float;
    gradient |= from.gradient;
    if (!value.is_float && output.dtype != at::kBool) {
      value.from_float |=
          from.is_float ? op.kind()->taints_integers : from.from_float;
    }
    if (!promotes && input->dtype == output.dtype && from.place.op != nullptr &&
        (from.entry == ValueSource::kComputed || from.covered_by_writes) &&
        !(from.dtype_by_autocast && from.place.op->copies)) {
      value.place = from.place;
      value.dtype_by_autocast = from.dtype_by_autocast;
    }
  }
  value.gradient =
      op.seeds_backward || (value.gradient && (gradient || !reads_floats));
}

}  // namespace

void Recorder::RecordArguments(Op& op, Arguments arguments) {
  const OpInfo& info = op.kind()->info;
  op.arguments.reserve(arguments.size());
  size_t tensors = 0;
  for (const c10::IValue& argument : arguments) {
    ForEachTensor(argument, [&](const at::Tensor&, int) { ++tensors; });
  }
  op.inputs.reserve(tensors);
  for (size_t slot = 0; slot < arguments.size(); ++slot) {
    const c10::IValue& argument = arguments[slot];
    const size_t before = op.inputs.size();
    if (argument.isTensor() || IsListOfTensors(argument)) {
      const bool reads = info.AccessTo(slot, arguments).reads;
      ForEachTensor(argument, [&](const at::Tensor& tensor, int position) {
        NoteIfSparse(tensor, op);
        WithValuesOf(tensor, [&](const at::Tensor& values) {
          AddInput(op, values, slot, position, reads);
        });
      });
    }
    if (IsListOfTensors(argument)) {
      op.arguments.emplace_back(
          static_cast<int64_t>(argument.toListRef().size()));
    } else if (op.inputs.size() == before && IsSafeToKeep(argument)) {
      AddConstant(argument, &op.constants);
      op.arguments.push_back(argument);
    } else {
      op.partly_traced |= op.inputs.size() == before;
      op.arguments.emplace_back();
    }
  }
  if (op.partly_traced || op.promoted) return;
  const uint32_t passed_on = op.kind()->pass_rule.PassedOn(arguments);
  for (Operand& input : op.inputs) {
    input.passed_on = input.slot < 32 && (passed_on >> input.slot & 1) != 0 &&
                      PassRulesHoldFor(input.dtype);
  }
}

void Recorder::AddInput(Op& op, const at::Tensor& tensor, size_t slot,
                        int position, bool reads) {
  Operand& operand = op.inputs.emplace_back(slot, position);
  std::optional<Region> region = DescribeTensor(tensor, operand);
  op.partly_traced |= operand.opaque;
  if (!region) return;
  StorageState& state = storages_->Of(StorageOf(tensor));
  Locate(tensor, state, *region, operand);
  if (!reads ||
      (op.kind() && op.kind()->is_triton && slot == 0 && IsUnwritten(state))) {
    return;
  }
  if (op.guard_only) {
    operand.value =
        NewValue(*std::move(region), ValueSource::kUnseen, op.context);
    operand.value->state = State::kKnown;
    return;
  }
  if (!operand.borrowed) operand.value = state.Find(*region);
  if (!operand.value) {
    operand.value =
        NewValue(*std::move(region), ValueSource::kUnseen, op.context);
    state.AddRead(operand.value, /*trusted=*/!operand.borrowed);
  }
  undo_writer_->Hold(op, state, StorageOf(tensor), operand, /*is_input=*/true);
}

void Recorder::PrepareWrites(Op& op, Arguments arguments, bool may_copy) {
  std::vector<UndoWriter::Target> targets;
  ForEachWritten(op, arguments, [&](const at::Tensor& tensor, Operand& input) {
    std::optional<Region> region = TracedRegionOf(tensor);
    if (!region) return;
    StorageState& state = storages_->Of(StorageOf(tensor));
    if (input.role.type == pb::Damage::NONE && tensor.requires_grad() &&
        !tensor.is_view() && tensor.is_leaf()) {
      input.role.type = pb::Damage::PARAMETER;
      state.SetRole(region->extent, input.role);
    }
    if (input.role.type != pb::Damage::NONE) {
      input.replaced = input.value ? input.value : state.Find(*region);
    }
    if (may_copy && input.slot == 0 && input.position < 0 &&
        IsPlain(arguments[0].toTensor())) {
      op.written_rows = Selection::OfRowsWrittenBy(op.kind()->info, arguments);
    }
    targets.push_back({&state, &StorageOf(tensor), &input, *std::move(region)});
  });
  if (!targets.empty())
    undo_writer_->BeforeWrites(op, std::move(targets), may_copy);
}

void Recorder::RecordOutputs(const Shared<Op>& op, Arguments arguments,
                             Arguments results) {
  const OpInfo& info = op->kind()->info;
  const bool collective = info.type() == OpInfo::Type::kCollective;
  op->outputs.reserve(info.is_foreach() && arguments[0].isList()
                          ? arguments[0].toListRef().size()
                          : results.size());
  // Results come first, since a witness is an op's first float output.
  uint32_t index = 0;
  for (size_t slot = 0; !collective && slot < results.size(); ++slot) {
    const bool is_argument = info.schema().returns()[slot].alias_info();
    ForEachTensor(results[slot], [&](const at::Tensor& tensor, int position) {
      ++index;
      if (is_argument) return;
      op->outputs.emplace_back(slot, position).index = index - 1;
      NoteIfSparse(tensor, *op);
      op->gives_sparse |= tensor.is_sparse();
      WithValuesOf(tensor, [&](const at::Tensor& values) {
        if (!FillOutput(op, values, ValueSource::kComputed))
          op->outputs.pop_back();
      });
    });
  }
  ForEachWritten(*op, arguments, [&](const at::Tensor& tensor, Operand& in) {
    Operand& output = op->outputs.emplace_back(in.slot, in.position);
    output.in_place = true;
    op->gives_sparse |= arguments[in.slot].isTensor() &&
                        arguments[in.slot].toTensor().is_sparse();
    output.replaced = std::move(in.replaced);
    if (!FillOutput(
            op, tensor,
            collective ? ValueSource::kReceived : ValueSource::kComputed)) {
      op->outputs.pop_back();
    }
  });
}

bool Recorder::FillOutput(const Shared<Op>& op, const at::Tensor& tensor,
                          ValueSource entry) {
  Operand& operand = op->outputs.back();
  std::optional<Region> region = DescribeTensor(tensor, operand);
  if (!region) {
    if (operand.opaque &&
        !tensor.key_set().has_backend(c10::BackendComponent::MetaBit) &&
        !tensor._is_zerotensor()) {
      coverage_->Miss(Gap::kOpaqueResults);
    }
    return false;
  }
  StorageState& state = storages_->Of(StorageOf(tensor));
  if (!operand.in_place) NoteWhoseMemory(tensor, state);
  Locate(tensor, state, *region, operand);
  // Some schemas do not say that a result is a view of an argument.
  if (!operand.in_place && !state.version.expired() &&
      std::any_of(op->inputs.begin(), op->inputs.end(), [&](const Operand& in) {
        return in.storage == operand.storage;
      })) {
    return false;
  }
  if (op->kind()->copies) {
    if (DeliversCollective(*op, state.Find(*region).get())) return false;
    if (IsAsynchronousDownload(*op, operand)) entry = ValueSource::kUnseen;
  }
  operand.value = NewValue(*std::move(region), entry, op->context);
  Value& value = *operand.value;
  value.producer = op;
  value.unscaled = op->kind()->unscales && operand.slot == 0;
  value.output = op->outputs.size() - 1;
  if (op->kind()->info.has_scratch() && value.output > 0) {
    value.is_float = false;
    value.state = State::kKnown;
  }
  state.AddWrite(operand.value);
  if (entry == ValueSource::kComputed) {
    Inherit(*op, operand);
    op->written_bytes += operand.bytes();
    undo_writer_->Hold(*op, state, StorageOf(tensor), operand,
                       /*is_input=*/false);
    if (op->written_rows && operand.in_place && operand.slot == 0) {
      undo_writer_->ScanWrittenRows(*op, StorageOf(tensor), operand);
    }
  } else {
    value.place = op->context.own;
  }
  return true;
}

void Recorder::RecordChecked(Op& check, const at::Tensor& tensor,
                             const at::Tensor& replaced) {
  if (std::optional<Region> region = TracedRegionOf(tensor)) {
    // A CUDA graph refills its outputs at each step, with no op.
    StorageState& state = storages_->Of(StorageOf(tensor));
    const Shared<Value> seen = state.Find(*region);
    if (seen && seen->step < check.context.step && !MayCarryChain(*seen)) {
      state.AddWrite(
          NewValue(*std::move(region), ValueSource::kUnseen, check.context));
    }
  }
  RecordRead(check, tensor);
  if (!replaced.defined()) return;
  if (const std::optional<Region> region = TracedRegionOf(replaced)) {
    check.inputs.back().replaced =
        storages_->Of(StorageOf(replaced)).Find(*region);
  }
}

void Recorder::RecordRead(Op& check, const at::Tensor& tensor) {
  AddInput(check, tensor, check.inputs.size(), -1, /*reads=*/true);
}

void Recorder::RecordRewritten(Op& check, const at::Tensor& tensor) {
  Shared<Value> before = RecordUnseenWrite(check.context, tensor);
  RecordRead(check, tensor);
  check.inputs.back().replaced = std::move(before);
}

Shared<Value> Recorder::RecordUnseenWrite(const OpContext& context,
                                          const at::Tensor& tensor) {
  std::optional<Region> region = TracedRegionOf(tensor);
  if (!region) return nullptr;
  StorageState& state = storages_->Of(StorageOf(tensor));
  Shared<Value> before = state.Find(*region);
  state.AddWrite(NewValue(*std::move(region), ValueSource::kUnseen, context));
  return before;
}

void Recorder::RecordGradient(Op& check, const at::Tensor& gradient,
                              const at::Tensor& parameter) {
  const std::optional<Region> region = TracedRegionOf(parameter);
  if (!region || !IsPlain(gradient)) return;
  RecordChecked(check, gradient, {});
  const Role role = storages_->Of(StorageOf(parameter)).RoleOf(region->extent);
  check.inputs.back().role = {pb::Damage::PARAMETER, role.name,
                              /*gradient=*/true};
}

const Value* Recorder::VerdictOn(const at::Tensor& tensor) {
  const std::optional<Region> region = TracedRegionOf(tensor);
  const Shared<Value> value =
      region ? storages_->Of(StorageOf(tensor)).Find(*region) : nullptr;
  return value && value->state == State::kKnown && !value->unknown ? value.get()
                                                                   : nullptr;
}

void Recorder::RecordAllocation(const OpContext& context,
                                const at::Tensor& tensor) {
  std::optional<Region> region = TracedRegionOf(tensor);
  if (!region) return;
  StorageState& state = storages_->Of(StorageOf(tensor));
  // An `out=` tensor, or one that only passes through, is not new.
  if (!state.writes().empty() || !state.version.expired()) return;
  NoteWhoseMemory(tensor, state);
  const OpInfo& op = context.own.op->info;
  const ValueSource source =
      op.type() != OpInfo::Type::kAllocation ? ValueSource::kNotRerun
      : op.Has(OpFact::kHandsIn)             ? ValueSource::kHandedIn
                                             : ValueSource::kUninitialised;
  auto value = NewValue(*std::move(region), source, context);
  value->place = context.own.stack != 0 ? context.own : context.forward;
  value->place.op = context.own.op;
  state.AddWrite(std::move(value));
}

void Recorder::SetRole(const at::Tensor& tensor, Role role) {
  if (const std::optional<Region> region = TracedRegionOf(tensor)) {
    storages_->Of(StorageOf(tensor)).SetRole(region->extent, role);
  }
}

}  // namespace nanhound
