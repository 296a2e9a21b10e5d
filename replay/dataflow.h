// A slice lists ops and storages, but no edges. This finds which op made what
// another reads, so that remedies can be looked for upstream of the origin.
#ifndef NANHOUND_REPLAY_DATAFLOW_H_
#define NANHOUND_REPLAY_DATAFLOW_H_

#include <optional>
#include <vector>

#include "proto/trace.pb.h"

namespace nanhound::replay {

// The slice must have passed CheckSlice(), and must outlive this.
class Dataflow {
 public:
  explicit Dataflow(const pb::Slice& slice);

  // The last op before `reader` that wrote to the storage of `tensor`. Nothing
  // if its values were loaded.
  std::optional<int> Producer(int reader, const pb::Tensor& tensor) const;

  // The origin, and the ops that feed it through at most `reach` edges. The
  // nearest come first.
  std::vector<int> Ancestors(int reach) const;

 private:
  const pb::Slice& slice_;
  std::vector<std::vector<int>> writers_;  // By storage, in order.
};

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_DATAFLOW_H_
