#ifndef NANHOUND_TRACER_OPS_OP_TRAITS_H_
#define NANHOUND_TRACER_OPS_OP_TRAITS_H_

#include <cstdint>

#include "tracer/ops/index_bounds.h"
#include "tracer/ops/op_info.h"
#include "tracer/ops/witness_rules.h"

namespace nanhound {

// What the tracer knows of an operator. One per overload, never freed.
struct OpTraits {
  explicit OpTraits(const c10::OperatorHandle& op);

  OpInfo info;
  uint64_t family;  // The same for `add`, `add_` and their overloads.
  Asserts asserts;
  WitnessRule pass_rule;
  bool copies;           // Its output is its input, perhaps in another dtype.
  bool taints_integers;  // A NaN in its input spoils its integer outputs.
  bool moves_data;       // It only rearranges elements.
  bool keeps_finite;     // Its output is finite wherever its one input is.
  bool discards;         // What it drops does not affect its result.
  bool takes_masks;      // It treats -inf as it would any huge negative number.
  bool adds;             // See OpFacts.
  bool outgrows_fp64;    // It can overflow fp64 on inputs that fit fp32.
  bool has_poles;        // It can be infinite without overflowing.
  // Fused attention's mask argument, whose infinities it never passes on.
  std::optional<size_t> mask;
  bool repeatable;     // Run again, it gives the same bits.
  bool unscales;       // GradScaler's check of the gradients.
  bool updates_scale;  // GradScaler's last op of a step.
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_OPS_OP_TRAITS_H_
