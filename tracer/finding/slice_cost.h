// Counts the bytes that slice_encoder will save for a slice, as ops join it.
// An op adds the inputs that no member computes, and takes away those that it
// computes for other members. It needs the Tracer's lock.
#ifndef NANHOUND_TRACER_FINDING_SLICE_COST_H_
#define NANHOUND_TRACER_FINDING_SLICE_COST_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "tracer/finding/slice_choice.h"
#include "tracer/tape/op_part.h"

namespace nanhound {

// An op that is about to join a slice.
struct Candidate {
  const Op& op;
  const OpDims& dims;
  LabelRanges ranges;
  bool on_chain = false;
  bool is_origin = false;
  // If only some rows of its first input are to be saved, their size.
  std::optional<int64_t> table_bytes;
};

class SliceCost {
 public:
  struct Bytes {
    int64_t saved = 0;    // Never less than the encoder saves.
    int64_t written = 0;  // By the ops, in a replay.
  };

  const Bytes& bytes() const { return bytes_; }
  // What bytes() would be with the op, or a little more.
  Bytes With(const Candidate& candidate, const SliceChoice& choice) const;
  // Call it once the op is among the members of `choice`.
  void Add(const Candidate& candidate, const SliceChoice& choice);

 private:
  // Those of the op's inputs that become new entries of `loads_`.
  OperandList NewLoads(const Candidate& candidate,
                       const SliceChoice& choice) const;
  int64_t LoadedBytes(const Value* value) const;

  Bytes bytes_;
  absl::flat_hash_map<const Value*, std::vector<Region>> loads_;
  // For a write, the loaded values that it is a part of.
  absl::flat_hash_map<const Value*, std::vector<const Value*>> loads_over_;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_FINDING_SLICE_COST_H_
