// A chain keeps only a few of its hops, so the ops that carried a birth to the
// damage are found by walking the tape backwards. It needs the Tracer's lock.
#ifndef NANHOUND_TRACER_FINDING_CHAIN_OPS_H_
#define NANHOUND_TRACER_FINDING_CHAIN_OPS_H_

#include <cstdint>
#include <map>
#include <optional>
#include <utility>

#include "tracer/finding/slice_choice.h"

namespace nanhound {

// An op, or one position of its parallel lists.
struct OpPosition {
  static OpPosition Of(const OutputRef& ref) {
    return {ref.op, ref.op->PositionOf(ref.operand())};
  }
  std::pair<uint64_t, int> key() const { return {op->sequence, position}; }

  Shared<Op> op;
  int position = -1;
};

// By key(), and so in the order they ran.
using OpPositions = std::map<std::pair<uint64_t, int>, OpPosition>;

struct ChainOps {
  OpPositions ops;
  // If not, some are no longer held, and `ops` are the first that carried it.
  bool whole = true;
  std::optional<OutputRef> sink;
};

ChainOps FindChainOps(const SliceRequest& request);

inline bool Carries(const Operand& operand, const Birth* birth) {
  return operand.value && operand.value->taint &&
         operand.value->taint->Carries(birth);
}

}  // namespace nanhound

#endif  // NANHOUND_TRACER_FINDING_CHAIN_OPS_H_
