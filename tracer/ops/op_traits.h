// The tracer asks the same questions of an op at every call, so the answers are
// worked out once. They come from the table of ops: to change what nanhound
// knows about an op, edit its row in op_table.cc.
#ifndef NANHOUND_TRACER_OPS_OP_TRAITS_H_
#define NANHOUND_TRACER_OPS_OP_TRAITS_H_

#include <cstdint>

#include "tracer/ops/index_bounds.h"
#include "tracer/ops/op_info.h"
#include "tracer/ops/witness_rules.h"

namespace nanhound {

// The Python package defines these. See hook/compiled_graphs.h and
// hook/triton_launch.h.
inline constexpr char kGraphOp[] = "nanhound::compiled_graph";
inline constexpr char kTritonOpPrefix[] = "triton_kernel::";

// One per overload. Immutable. OpFact describes the facts of the same names.
struct OpTraits {
  explicit OpTraits(const c10::OperatorHandle& op);

  OpInfo info;
  Asserts asserts;
  bool copies;
  bool taints_integers;  // A NaN in its input spoils its integer outputs.
  bool moves_data;       // It copies or rearranges.
  bool keeps_finite;
  bool discards;
  bool takes_masks;
  bool adds;
  bool outgrows_fp64;
  bool has_poles;  // Assumed of every op outside aten.
  bool repeatable;
  bool may_rerun;  // Running it again in the process changes only tensors.
  bool unscales;
  bool updates_scale;
  bool spreads;
  bool scrubs;
  bool reads_out;
  bool is_graph;  // It stands for a call of a compiled graph.
  // It stands for a launch of a Triton kernel. It may write only a part of a
  // tensor, so it counts as reading that too, unless no op has written it yet.
  bool is_triton;
  bool casts;  // It copies into the dtype that its second argument names.
  // It may be how the program looks for non-finite values, or loses them.
  bool examines;
  uint64_t family;  // The same for `add`, `add_` and their overloads.
  WitnessRule pass_rule;
  // Fused attention's mask argument, whose infinities it never passes on.
  std::optional<size_t> mask;
  std::optional<size_t> reduction;  // A loss function's argument of that name.
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_OPS_OP_TRAITS_H_
