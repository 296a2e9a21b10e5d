#include "tracer/provenance/taint_tracker.h"

#include <algorithm>
#include <utility>

#include "tracer/tape/op_part.h"

namespace nanhound {
namespace {

// How many ops after a chain went into unseen code it may come out again.
constexpr uint64_t kLongestDetour = 16;

bool IsEmpty(const Taint& taint) { return taint.Worst() == nullptr; }

void SetTaint(Value& value, const Taint& taint) {
  value.taint = IsEmpty(taint) ? nullptr : std::make_unique<Taint>(taint);
}

// A lone infinity, or zeros and -inf: data is never like that, but a mask or a
// starting minimum is.
bool LooksDeliberate(const Value& value) {
  return value.is_mask() ||
         (value.census.nan == 0 && value.region.elements() == 1);
}

// What brought in the part of `value` that no op computed.
const Value& Entrance(const Value& value) {
  for (const auto& source : value.sources) {
    if (source->entry != ValueSource::kComputed) return *source;
  }
  return value;
}

// Whether the op's finite result is what the true values would have given too.
bool EndsHarmlessly(const Op& op, const Operand& input, const Link& link) {
  const Census& census = input.value->census;
  const bool like_a_mask = census.nan == 0 && census.pos_inf == 0;
  return op.kind()->discards || (op.kind()->takes_masks && like_a_mask) ||
         (op.promoted && link.always_promoted);
}

void Inherit(const ValueOnChain& comparison, Value& value) {
  const Chain known = value.comparison ? value.comparison->chain : nullptr;
  if (Worse(known, comparison.chain) != known) {
    value.comparison = std::make_unique<ValueOnChain>(comparison);
  }
}

// For an op that read a value on a chain, or a comparison of one.
void FollowComparisons(const Op& op) {
  for (const Operand& output : op.outputs) {
    Value& value = *output.value;
    const bool is_truth = output.dtype == at::kBool;
    if (value.is_float || !(is_truth || value.region.elements() == 1)) continue;
    for (const Operand* input :
         JoinedOperands(op, op.inputs, op.PositionOf(output))) {
      if (!input->value) continue;
      if (input->value->comparison) Inherit(*input->value->comparison, value);
      if (const Taint* taint = input->value->chains(); taint && is_truth) {
        Inherit({taint->Worst(), input->value}, value);
      }
    }
  }
}

// A NaN that marks a missing value is data, and the loss may rightly leave it
// out. But the backward pass multiplies it by that zero gradient, which is the
// fault. This gives the NaN's chain if the op is the one that does so.
Chain MissingValueIn(const Op& op, const Value& output, const Taint& inputs) {
  const Chain& nan = inputs.chains[kNan];
  if (!nan || !output.gradient || output.census.nan == 0 ||
      nan->birth->damaging || nan->birth->context.phase != pb::FORWARD) {
    return nullptr;
  }
  const Birth& birth = *nan->birth;
  const bool is_data = birth.entry == ValueSource::kHandedIn ||
                       birth.entry == ValueSource::kUnseen ||
                       birth.entry == ValueSource::kNotRerun ||
                       birth.strength == Strength::kConstant;
  // A layer that is given a NaN spoils its whole gradient, so there the data is
  // to blame.
  const bool by_element =
      op.kind()->info.is_pointwise() ||
      std::all_of(op.inputs.begin(), op.inputs.end(),
                  [&](const Operand& input) {
                    return input.sizes() == op.outputs[output.output].sizes() ||
                           input.shape.empty();
                  });
  const bool gradient_is_finite = std::none_of(
      op.inputs.begin(), op.inputs.end(), [](const Operand& input) {
        return input.value && input.value->gradient &&
               input.value->from_backward && input.value->dirty();
      });
  return is_data && by_element && gradient_is_finite ? nan : nullptr;
}

}  // namespace

Taint TaintOfInputs(const Op& op, int position, std::optional<size_t> except) {
  Taint taint;
  for (const Operand* input : JoinedOperands(op, op.inputs, position)) {
    if (input->slot != except && input->value && input->value->chains()) {
      taint.Merge(*input->value->chains());
    }
  }
  return taint;
}

void TaintTracker::Follow(const Shared<Op>& op) {
  scaler_in_use_ |= op->scales_loss;
  bool tainted = false;
  bool compared = false;
  for (size_t i = 0; i < op->inputs.size(); ++i) {
    const Value* value = op->inputs[i].value.get();
    if (value == nullptr) continue;
    if (!value->judged) JudgeInput(op, i);
    compared |= value->comparison != nullptr;
    if (value->chains() == nullptr) continue;
    tainted = true;
    latest_was_read_ |= latest_ && value->taint->Carries(latest_->birth.get());
  }
  for (size_t i = 0; i < op->outputs.size(); ++i) {
    Value& value = *op->outputs[i].value;
    if (value.entry != ValueSource::kComputed) {
      if (tainted) SetTaint(value, TaintOfInputs(*op));
      continue;
    }
    value.judged = true;
    if (value.dirty() || (tainted && !value.is_float)) JudgeOutput(op, i);
  }
  if (tainted || compared) FollowComparisons(*op);
  if (tainted && op->kind() != nullptr) NoteVanishing(op);
}

void TaintTracker::JudgeInput(const Shared<Op>& op, size_t input) {
  Value& value = *op->inputs[input].value;
  if (value.state != Value::State::kKnown) return;
  if (value.unknown) {
    // An in-place collective overwrites its input before that can be scanned.
    for (const auto& source : value.sources) {
      if (source->dirty() && value.region.Covers(source->region)) {
        value.census.nan += source->census.nan;
        value.census.pos_inf += source->census.pos_inf;
        value.census.neg_inf += source->census.neg_inf;
      }
    }
    for (const Operand& output : op->outputs) {
      if (output.value->dirty()) value.census = output.value->census;
    }
  }
  Taint offered = value.taint ? *value.taint : Taint();
  for (const auto& source : value.sources) {
    if (source->taint) offered.Merge(*source->taint);
    if (source->comparison) Inherit(*source->comparison, value);
  }
  Taint taint;
  if (!value.is_float) taint.chains[kInteger] = offered.chains[kInteger];
  Chain outside;
  for (const NonFiniteClass of : {kNan, kPosInf, kNegInf}) {
    if (!Holds(value.census, of)) continue;
    // A reduction across ranks turns opposite infinities into NaN.
    const Chain inherited =
        of == kNan && !offered.chains[of] &&
                Entrance(value).entry == ValueSource::kReceived
            ? offered.Worst()
            : offered.chains[of];
    if (!inherited && !outside) outside = BirthOutside(op, input, of);
    taint.chains[of] = inherited ? inherited : outside;
  }
  value.judged = true;
  SetTaint(value, taint);
}

Chain TaintTracker::BirthOutside(const Shared<Op>& op, size_t input,
                                 NonFiniteClass born) {
  const Operand& operand = op->inputs[input];
  const Value& value = *operand.value;
  const Value& entrance = Entrance(value);
  const bool maybe_kernel =
      !operand.borrowed && (entrance.entry == ValueSource::kUnseen ||
                            entrance.entry == ValueSource::kUninitialised ||
                            entrance.entry == ValueSource::kNotRerun);
  // A chain that no op has read went into compiled code or an extension.
  if (maybe_kernel && latest_ && !latest_was_read_ &&
      !latest_->birth->habitual &&
      op->sequence - latest_sequence_ <= kLongestDetour) {
    return latest_;
  }
  Birth birth{.entry = entrance.entry,
              .born = born,
              .scaled = scaler_in_use_
                            ? op->context.phase != pb::FORWARD
                            : value.gradient && value.dtype() == at::kHalf,
              .context = op->context,
              .census = value.census,
              .dtype = value.region.dtype,
              .operand = input};
  if (entrance.entry != ValueSource::kUnseen)
    birth.context.own = entrance.place;
  if (entrance.entry != ValueSource::kUninitialised &&
      entrance.entry != ValueSource::kReceived && LooksDeliberate(value)) {
    birth.strength = Strength::kConstant;
  }
  const Hop hop{birth.context, value.census};
  return Begin(Register(std::move(birth), op), hop);
}

void TaintTracker::JudgeOutput(const Shared<Op>& op, size_t output) {
  const Operand& operand = op->outputs[output];
  Value& value = *operand.value;
  const OpTraits& kind = *op->kind();
  const bool infinite = value.census.pos_inf + value.census.neg_inf > 0;
  Taint inputs = TaintOfInputs(*op, op->PositionOf(operand),
                               infinite ? kind.mask : std::nullopt);
  // The graph's ops have shown that its inputs do not account for the result.
  if (op->compiled_graph) inputs = {};
  const Chain missing = MissingValueIn(*op, value, inputs);
  if (missing) inputs.chains[kNan] = nullptr;
  // A program may have a loss scaler of its own, which is there for fp16.
  const bool scalable =
      value.gradient && (scaler_in_use_ || operand.dtype == at::kHalf);
  const Hop hop{op->context, value.census, !value.is_float, op->promoted};
  Taint taint;
  if (value.is_float) {
    taint = Propagate(
        inputs, {op->constants, kind.adds, kind.has_poles}, hop,
        [&](Strength strength, NonFiniteClass born, const Chain& from) {
          Birth birth{.strength = strength,
                      .born = born,
                      .scaled = op->scales_loss || scalable,
                      .context = op->context,
                      .census = value.census,
                      .dtype = value.region.dtype,
                      .operand = output};
          birth.from_missing_value = missing && born == kNan;
          if (const Chain& cause = birth.from_missing_value ? missing : from) {
            birth.constant = cause->birth->context;
          }
          return Register(std::move(birth), op);
        });
  } else if (value.from_float) {
    const Chain chain =
        kind.taints_integers ? inputs.Worst() : inputs.chains[kInteger];
    if (chain) taint.chains[kInteger] = Extend(chain, hop);
  }
  SetTaint(value, taint);

  const Birth* last = nullptr;
  for (const Chain& chain : taint.chains) {
    if (!chain || chain->birth.get() == last) continue;
    last = chain->birth.get();
    birth_ops_->AddDescendant(*chain->birth, {op, output});
  }
  const Chain worst = taint.Worst();
  if (IsReal(worst)) {
    latest_ = worst;
    latest_sequence_ = op->sequence;
    latest_was_read_ = false;
  }
}

void TaintTracker::NoteVanishing(const Shared<Op>& op) {
  for (const Operand& input : op->inputs) {
    if (!input.value || !input.value->chains()) continue;
    std::optional<size_t> finite;
    bool travels_on = false;
    for (const Operand* output :
         JoinedOperands(*op, op->outputs, op->PositionOf(input))) {
      travels_on |= output->value->taint || output->value->unknown;
      if (!finite && output->value->is_float) finite = output->value->output;
    }
    if (travels_on || !finite) continue;
    for (const Chain& chain : input.value->taint->chains) {
      const auto evidence = chain ? chain->birth->evidence.lock() : nullptr;
      if (!evidence || evidence->vanished_chain ||
          EndsHarmlessly(*op, input, *chain)) {
        continue;
      }
      evidence->vanished_chain = chain;
      evidence->vanished_at = {op, *finite};
    }
  }
}

std::shared_ptr<Birth> TaintTracker::Register(Birth birth,
                                              const Shared<Op>& op) {
  birth.serial = ++births_;
  birth.op = op;
  auto shared = std::make_shared<Birth>(std::move(birth));
  if (shared->strength == Strength::kReal) {
    birth_ops_->Open(shared, op);
  } else if (shared->infinite()) {
    ++constants_;
  }
  return shared;
}

}  // namespace nanhound
