// Which ops a slice holds, and which part of each: what slice_selector decides
// and slice_encoder saves. All of it is guarded by the Tracer's lock.
#ifndef NANHOUND_TRACER_FINDING_SLICE_CHOICE_H_
#define NANHOUND_TRACER_FINDING_SLICE_CHOICE_H_

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "tracer/provenance/birth_ops.h"
#include "tracer/tape/operand_box.h"
#include "tracer/tape/tape.h"

namespace nanhound {

// What a slice is to explain.
struct SliceRequest {
  Shared<Op> origin;
  int position = -1;  // In the origin's parallel lists.
  // Null if the origin is just an op that failed.
  const Birth* birth = nullptr;
  // The chain leads to a damaged value, or into an op that failed or in which
  // it vanished.
  Shared<Value> damaged;
  Shared<Op> last;
  std::optional<size_t> last_output;  // Where it vanished.
  // An operand of the origin, and the index in it of an element that shows the
  // fault. Without one, the batch cannot be cut.
  const Operand* faulty = nullptr;
  std::vector<int64_t> faulty_index;
  int64_t budget = 0;  // For all the saved tensors.
  bool origin_only = false;
  // It takes every op of the step that leads to the damage. See step_ops.h.
  bool whole_step = false;
};

struct SliceChoice {
  struct Member {
    Shared<Op> op;
    std::set<int> positions;  // In its parallel lists; empty for all of the op.
    bool on_chain = false;
  };

  bool Has(const Op& op, int position) const;
  // Whether an op of the slice computes this value, which an op wrote.
  bool Computes(const Value& write) const;
  // Whether the slice computes all that a read of `value` sees.
  bool ComputesAll(const Value& value) const;
  Box BoxOf(const Operand& operand) const;

  std::map<uint64_t, Member> members;  // By sequence number.
  // Of the operands that are cut down. The members keep them alive.
  absl::flat_hash_map<const Operand*, Box> boxes;
  // Outputs that the cut changes, such as a sum over the samples.
  absl::flat_hash_set<const Operand*> partial;
  // Tables of which only the rows that were read are to be saved.
  absl::flat_hash_set<const Operand*> tables;
  std::optional<OutputRef> sink;
  bool origin_fits = true;   // Its own tensors are within the budget.
  bool over_budget = false;  // The budget kept some op out.
  bool ancestors_cut = false;
  bool chain_cut = false;
  std::vector<std::string> cuts;
};

// Whether the output's elements are saved though its op can be run: a random
// op's are, so that its draws are the same in every replay. On the chain only a
// mask is, as the other outputs would carry the fault past any cure.
inline bool SavesDraw(const Op& op, const Operand& output, bool on_chain) {
  return op.random && !(on_chain && output.value->is_float);
}

}  // namespace nanhound

#endif  // NANHOUND_TRACER_FINDING_SLICE_CHOICE_H_
