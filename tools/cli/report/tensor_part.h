#ifndef NANHOUND_TOOLS_CLI_REPORT_TENSOR_PART_H_
#define NANHOUND_TOOLS_CLI_REPORT_TENSOR_PART_H_

#include <cstdint>
#include <string>
#include <vector>

#include "proto/trace.pb.h"

namespace nanhound {

// A slice may hold only some samples of a tensor, but the user knows it by the
// program's shape and indices. This says where the saved part lies in the
// whole. A tensor whose part does not fit its whole, as in a damaged trace, is
// taken to be whole.
class TensorPart {
 public:
  explicit TensorPart(const pb::Tensor& tensor);

  bool is_partial() const { return sizes_ != whole_sizes_; }
  const std::vector<int64_t>& whole_sizes() const { return whole_sizes_; }

  // The program's index of the saved element at `index`, which has the tensor's
  // rank.
  std::vector<int64_t> WholeIndex(std::vector<int64_t> index) const;

  // "[4:6, :]".
  std::string Ranges() const;

 private:
  std::vector<int64_t> sizes_;
  std::vector<int64_t> whole_sizes_;
  std::vector<int64_t> start_;
};

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_REPORT_TENSOR_PART_H_
