#ifndef NANHOUND_TRACER_FINDING_SLICE_SELECTOR_H_
#define NANHOUND_TRACER_FINDING_SLICE_SELECTOR_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tracer/provenance/birth_ops.h"
#include "tracer/tape/tape.h"

namespace nanhound {

// What a slice is to explain.
struct SliceRequest {
  Shared<Op> origin;
  int position = -1;  // In the origin's parallel lists.
  const Birth* birth =
      nullptr;  // Null if the origin is just an op that failed.
  // The chain leads to a damaged value, or into an op that failed or in which
  // it vanished.
  Shared<Value> damaged;
  Shared<Op> last;
  std::optional<size_t> last_output;  // Where it vanished.
  int64_t budget = 0;                 // For the values that must be saved.
};

// The ops of a slice.
struct SliceChoice {
  struct Member {
    Shared<Op> op;
    std::vector<int> positions;  // Sorted; empty for all of the op.
    bool on_chain = false;
  };

  // Whether an op of the slice computes this value, which an op wrote.
  bool Computes(const Value& write) const;

  std::map<uint64_t, Member> members;  // By sequence number.
  std::optional<OutputRef> sink;
  bool ancestors_cut = false;
  bool chain_cut = false;
  std::vector<std::string> cuts;
};

// Takes the origin, then the chain, then the latest ancestors, from the ops
// that the window and the evidence still hold. It needs the Tracer's lock.
SliceChoice ChooseSlice(const SliceRequest& request);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_FINDING_SLICE_SELECTOR_H_
