// A slice's tensors have no names. These give them the ones that `show
// --tensor` takes and that `export` writes.
#ifndef NANHOUND_TOOLS_CLI_TENSORS_SAVED_TENSORS_H_
#define NANHOUND_TOOLS_CLI_TENSORS_SAVED_TENSORS_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/trace.pb.h"

namespace nanhound {

// A tensor of a slice, under the name that `show --tensor` takes.
struct SavedTensor {
  std::string name;
  pb::Tensor tensor;
  const pb::Op* op = nullptr;  // Into the finding.
};

// An op's tensor arguments, saved or not, named "self" or, in a list,
// "tensors.0".
std::vector<SavedTensor> InputTensors(const pb::Op& op);

// What an op wrote, saved or not, named "0", "1" and so on.
std::vector<SavedTensor> OutputTensors(const pb::Op& op);

// All of the origin's, as "in.self" and "out.0"; then those of the slice's
// other ops whose values were saved, as "op12.in.self", "op12.out.0" and
// "op12.load.0".
std::vector<SavedTensor> SavedTensors(const pb::Finding& finding);

// The "in." of an origin's input may be left out.
absl::StatusOr<SavedTensor> FindSavedTensor(const pb::Finding& finding,
                                            const std::string& name);

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_TENSORS_SAVED_TENSORS_H_
