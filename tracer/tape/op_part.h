// An op need not be run again in full. One position of its parallel lists can
// run alone, and so can a range of its samples. These need the Tracer's lock.
#ifndef NANHOUND_TRACER_TAPE_OP_PART_H_
#define NANHOUND_TRACER_TAPE_OP_PART_H_

#include <map>
#include <optional>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "tracer/ops/dim_labels.h"
#include "tracer/tape/operand_box.h"
#include "tracer/tape/tape.h"

namespace nanhound {

using OperandList = absl::InlinedVector<const Operand*, 6>;

// Those of an op's inputs or outputs for which Op::Joins() holds. The time does
// not grow with the length of the op's lists.
OperandList JoinedOperands(const Op& op, const PoolVector<Operand>& operands,
                           int position);

// The range to keep of each label that is cut. See dim_labels.h.
using LabelRanges = std::map<int, IndexRange>;

// The labels of one op's dimensions. The op must outlive it.
class OpDims {
 public:
  OpDims(const Op& op, int position);

  const OperandList& inputs() const { return inputs_; }
  const OperandList& outputs() const { return outputs_; }
  bool samples_interact() const { return labels_.samples_interact; }
  // If the op reads only some rows of its first input.
  const std::optional<Lookup>& lookup() const { return lookup_; }

  // `operand` is one of inputs() and outputs().
  int LabelOf(const Operand& operand, size_t dim) const;
  Box BoxOf(const Operand& operand, const LabelRanges& ranges) const;
  // Whether the output would hold the values that it has in the whole op.
  bool IsExact(const Operand& output, const LabelRanges& ranges) const;

  // A record of the op on these ranges, for Rerun(). It is on no tape.
  Shared<Op> Narrowed(const LabelRanges& ranges) const;

 private:
  const Op* op_;
  OperandList inputs_;
  OperandList outputs_;
  DimLabels labels_;
  std::optional<Lookup> lookup_;
};

// Ever smaller parts of the op that hold element `index` of `operand`. Its
// dimensions are cut down to one index in turn, the outermost in memory first,
// after leaving the `skipped` outermost ones whole.
std::vector<LabelRanges> ShrinkingRanges(const OpDims& dims,
                                         const Operand& operand,
                                         absl::Span<const int64_t> index,
                                         size_t skipped = 0);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_TAPE_OP_PART_H_
