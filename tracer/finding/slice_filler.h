// Fills a slice with ops until its budget is spent, for one given part of the
// origin: first the chain, then the latest ancestors, from the ops that are
// still held. It reads no tensor, so that many parts can be tried.
#ifndef NANHOUND_TRACER_FINDING_SLICE_FILLER_H_
#define NANHOUND_TRACER_FINDING_SLICE_FILLER_H_

#include <cstdint>
#include <map>
#include <utility>

#include "tracer/finding/chain_ops.h"
#include "tracer/finding/slice_choice.h"
#include "tracer/tape/op_part.h"

namespace nanhound {

// Guarded by the Tracer's lock. The request must outlive it.
class SliceFiller {
 public:
  explicit SliceFiller(const SliceRequest& request);

  // With no `ranges`, nothing is cut but ops.
  SliceChoice Fill(const LabelRanges& ranges);

  const OpDims& DimsOf(const OpPosition& at);

 private:
  class Attempt;

  const SliceRequest& request_;
  const ChainOps chain_;
  std::map<std::pair<uint64_t, int>, OpDims> dims_;  // Of the ops met so far.
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_FINDING_SLICE_FILLER_H_
