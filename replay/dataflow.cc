#include "replay/dataflow.h"

#include <iterator>

#include "absl/algorithm/container.h"
#include "proto/slice.h"

namespace nanhound::replay {

Dataflow::Dataflow(const pb::Slice& slice)
    : slice_(slice), writers_(slice.storages_size()) {
  for (int op = 0; op < slice.ops_size(); ++op) {
    for (const pb::Output& output : slice.ops(op).outputs()) {
      writers_[output.tensor().storage()].push_back(op);
    }
  }
}

std::optional<int> Dataflow::Producer(int reader,
                                      const pb::Tensor& tensor) const {
  const std::vector<int>& writers = writers_[tensor.storage()];
  const auto next = absl::c_lower_bound(writers, reader);
  if (next == writers.begin()) return std::nullopt;
  return *std::prev(next);
}

std::vector<int> Dataflow::Ancestors(int reach) const {
  std::vector<int> found = {OriginIndex(slice_)};
  std::vector<int> distance(slice_.ops_size(), -1);
  distance[found[0]] = 0;
  for (size_t next = 0; next < found.size(); ++next) {
    const int op = found[next];
    if (distance[op] == reach) break;
    for (const TensorArgument& argument : TensorArguments(slice_.ops(op))) {
      const std::optional<int> producer = Producer(op, *argument.tensor);
      if (!producer || distance[*producer] >= 0) continue;
      distance[*producer] = distance[op] + 1;
      found.push_back(*producer);
    }
  }
  return found;
}

}  // namespace nanhound::replay
