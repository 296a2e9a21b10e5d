#include "tools/cli/report/tensor_part.h"

#include "absl/strings/str_cat.h"

namespace nanhound {

TensorPart::TensorPart(const pb::Tensor& tensor)
    : sizes_(tensor.sizes().begin(), tensor.sizes().end()),
      whole_sizes_(sizes_),
      start_(sizes_.size(), 0) {
  const int rank = tensor.sizes_size();
  if (tensor.whole_sizes_size() != rank || tensor.start_size() != rank) return;
  for (int i = 0; i < rank; ++i) {
    if (sizes_[i] < 0 || tensor.start(i) < 0 ||
        tensor.whole_sizes(i) < sizes_[i] ||
        tensor.start(i) > tensor.whole_sizes(i) - sizes_[i]) {
      return;
    }
  }
  whole_sizes_.assign(tensor.whole_sizes().begin(), tensor.whole_sizes().end());
  start_.assign(tensor.start().begin(), tensor.start().end());
}

std::vector<int64_t> TensorPart::WholeIndex(std::vector<int64_t> index) const {
  for (size_t i = 0; i < index.size(); ++i) index[i] += start_[i];
  return index;
}

std::string TensorPart::Ranges() const {
  std::string text = "[";
  for (size_t i = 0; i < sizes_.size(); ++i) {
    absl::StrAppend(&text, i == 0 ? "" : ", ",
                    sizes_[i] == whole_sizes_[i]
                        ? ":"
                        : absl::StrCat(start_[i], ":", start_[i] + sizes_[i]));
  }
  return text + "]";
}

}  // namespace nanhound
