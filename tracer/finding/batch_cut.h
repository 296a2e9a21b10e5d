// When a slice keeps only some samples of its origin, every other op must be
// cut to match: none may read an element that an op of the slice should have
// written and no longer does. This works out each op's part from those of its
// neighbours, as ops join the slice. It needs the Tracer's lock.
#ifndef NANHOUND_TRACER_FINDING_BATCH_CUT_H_
#define NANHOUND_TRACER_FINDING_BATCH_CUT_H_

#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "tracer/finding/slice_choice.h"
#include "tracer/tape/op_part.h"

namespace nanhound {

// The ops that it is given must outlive it. Every call takes the same `choice`.
class BatchCut {
 public:
  // For an op that comes after the members that feed it: the part that they
  // provide for. Its results may be partial. Nothing if it needs more of them,
  // as attention does of a part of a sequence.
  std::optional<LabelRanges> RangesAfter(const OpDims& op,
                                         const SliceChoice& choice) const;

  // For an op that feeds members: a part that gives just what they read in the
  // whole op. Nothing if that needs more than other members provide.
  std::optional<LabelRanges> RangesBefore(const OpDims& op,
                                          const SliceChoice& choice) const;

  // Whether a member reads some of what the op wrote.
  bool IsRead(const OpDims& op, const SliceChoice& choice) const;

  // The op has joined the slice. Notes its boxes in `choice`.
  void Add(const OpDims& op, const LabelRanges& ranges, SliceChoice* choice);

 private:
  // The box of `output` that members read; nothing if they read none of it.
  std::optional<Box> ReadBox(const Operand& output,
                             const SliceChoice& choice) const;
  // The members' outputs that `input` reads and that are cut down.
  OperandList CutWriters(const Operand& input) const;

  absl::flat_hash_map<const Value*, const Operand*> cut_writers_;
  absl::flat_hash_map<const Value*, OperandList> readers_;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_FINDING_BATCH_CUT_H_
