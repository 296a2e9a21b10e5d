#include "tracer/ops/dim_labels.h"

#include <algorithm>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"

namespace nanhound {
namespace {

int RankOf(const TensorShape& tensor) {
  return static_cast<int>(tensor.sizes.size());
}

class Labeller {
 public:
  Labeller(const OpInfo& op, Arguments arguments,
           absl::Span<const TensorShape> tensors)
      : op_(op), arguments_(arguments), tensors_(tensors) {
    for (const TensorShape& tensor : tensors) {
      labels_.of_tensor.emplace_back(tensor.sizes.size(), kNoLabel);
      if (!IsParameter(tensor)) rank_ = std::max(rank_, RankOf(tensor));
    }
  }

  DimLabels Label() && {
    switch (const Separable separable = op_.row().separable) {
      case Separable::kOnlyIfPointwise:
        if (op_.is_pointwise()) ByElement();
        break;
      case Separable::kByElement:
        ByElement();
        break;
      case Separable::kExceptAlongDim:
      case Separable::kReducesAlongDim:
        AlongDim(separable == Separable::kReducesAlongDim);
        break;
      case Separable::kAsMatrixProduct:
        AsMatrixProduct();
        break;
      case Separable::kAsLookup:
        AsLookup();
        break;
      case Separable::kBySample:
        BySample(/*least_rank=*/1, /*all_results=*/true);
        break;
      case Separable::kAsAttention:
        BySample(/*least_rank=*/3, /*all_results=*/true);
        break;
      case Separable::kBySampleInFirstResult:
        BySample(/*least_rank=*/1, /*all_results=*/false);
        break;
      case Separable::kAsBatchNorm:
        BySample(/*least_rank=*/2, /*all_results=*/false);
        labels_.samples_interact =
            Argument("training") != false && Argument("train") != false;
        break;
      case Separable::kByLeadingDims:
        ByLeadingDims();
        break;
    }
    DropUnusable();
    return std::move(labels_);
  }

 private:
  // None if the op has no such argument.
  c10::IValue Argument(absl::string_view name) const {
    const std::optional<size_t> slot = op_.Find(name);
    return slot && *slot < arguments_.size() ? arguments_[*slot]
                                             : c10::IValue();
  }

  bool IsResult(const TensorShape& tensor) const {
    return tensor.is_result || op_.schema().arguments()[tensor.slot].is_out();
  }

  bool IsParameter(const TensorShape& tensor) const {
    return !tensor.is_result && (op_.Find("weight") == tensor.slot ||
                                 op_.Find("bias") == tensor.slot);
  }

  void Assign(absl::FunctionRef<int(const TensorShape&, int dim)> label) {
    for (size_t i = 0; i < tensors_.size(); ++i) {
      for (int dim = 0; dim < RankOf(tensors_[i]); ++dim) {
        labels_.of_tensor[i][dim] = label(tensors_[i], dim);
      }
    }
  }

  // Broadcasting lines dimensions up from the last, so labels count from there.
  static int FromLast(const TensorShape& tensor, int dim) {
    return RankOf(tensor) - 1 - dim;
  }

  void ByElement() { Assign(FromLast); }

  void AlongDim(bool reduces) {
    const c10::IValue argument = Argument("dim");
    std::vector<int64_t> named;
    if (argument.isInt()) named = {argument.toInt()};
    if (argument.isIntList()) named = argument.toIntVector();
    std::vector<int> others;
    for (int dim = 0; dim < rank_ && !named.empty(); ++dim) {
      if (!absl::c_linear_search(named, dim) &&
          !absl::c_linear_search(named, dim - rank_)) {
        others.push_back(dim);
      }
    }
    Assign([&](const TensorShape& tensor, int dim) {
      if (RankOf(tensor) == rank_) {
        return reduces || absl::c_linear_search(others, dim) ? dim : kNoLabel;
      }
      return tensor.sizes.size() == others.size() ? others[dim] : kNoLabel;
    });
  }

  // The factors are the last two tensor arguments. An addend comes before them.
  void AsMatrixProduct() {
    const std::optional<size_t> mat2 = op_.Find("mat2");
    const std::optional<size_t> right = mat2 ? mat2 : op_.Find("batch2");
    if (!right) return;
    Assign([&](const TensorShape& tensor, int dim) {
      const int label = FromLast(tensor, dim);
      const bool is_inner =
          !IsResult(tensor) && ((tensor.slot + 1 == *right && label == 0) ||
                                (tensor.slot == *right && label == 1));
      return is_inner ? rank_ : label;
    });
  }

  // Labels are the dimensions of the result.
  void AsLookup() {
    const std::optional<Lookup> lookup = LookupOf(op_, arguments_, tensors_);
    if (!lookup) return;
    const TensorShape& indices = tensors_[lookup->indices];
    const int indexed = static_cast<int>(lookup->dim);
    const int result_rank = RankOf(tensors_[0]) - 1 + RankOf(indices);
    for (const TensorShape& tensor : tensors_.subspan(1)) {
      const bool expected = IsResult(tensor) ? RankOf(tensor) == result_rank
                                             : &tensor == &indices;
      if (!expected) return;
    }
    Assign([&](const TensorShape& tensor, int dim) {
      if (IsResult(tensor)) return dim;
      if (&tensor == &indices) return indexed + dim;
      if (dim == indexed) return kNoLabel;
      return dim < indexed ? dim : dim - 1 + RankOf(indices);
    });
  }

  void BySample(int least_rank, bool all_results) {
    if (rank_ < 2) return;  // It is one sample, with no batch dimension.
    Assign([&](const TensorShape& tensor, int dim) {
      const bool has_samples =
          RankOf(tensor) >= least_rank && !IsParameter(tensor) &&
          (all_results || !tensor.is_result || tensor.slot == 0);
      return has_samples && dim == 0 ? 0 : kNoLabel;
    });
  }

  void ByLeadingDims() {
    const c10::IValue shape = Argument("normalized_shape");
    const c10::IValue pad = Argument("pad");
    if (!shape.isList() && !pad.isList()) return;
    const int trailing = static_cast<int>(
        shape.isList() ? shape.toListRef().size() : pad.toListRef().size() / 2);
    Assign([&](const TensorShape& tensor, int dim) {
      return RankOf(tensor) == rank_ && dim < rank_ - trailing ? dim : kNoLabel;
    });
  }

  // A dimension of one element is broadcast. Otherwise, dimensions of different
  // sizes do not go together, whatever the op's row says.
  void DropUnusable() {
    constexpr int64_t kDiffers = -1;
    absl::flat_hash_map<int, int64_t> sizes;
    for (size_t i = 0; i < tensors_.size(); ++i) {
      for (int dim = 0; dim < RankOf(tensors_[i]); ++dim) {
        const int64_t size = tensors_[i].sizes[dim];
        if (size == 1) continue;
        int64_t& known =
            sizes.try_emplace(labels_.of_tensor[i][dim], size).first->second;
        if (known != size) known = kDiffers;
      }
    }
    for (size_t i = 0; i < tensors_.size(); ++i) {
      for (int dim = 0; dim < RankOf(tensors_[i]); ++dim) {
        int& label = labels_.of_tensor[i][dim];
        if (tensors_[i].sizes[dim] <= 1 || sizes[label] == kDiffers) {
          label = kNoLabel;
        }
      }
    }
  }

  const OpInfo& op_;
  const Arguments arguments_;
  const absl::Span<const TensorShape> tensors_;
  int rank_ = 0;  // The highest among the tensors that may hold samples.
  DimLabels labels_;
};

}  // namespace

DimLabels LabelDims(const OpInfo& op, Arguments arguments,
                    absl::Span<const TensorShape> tensors) {
  return Labeller(op, arguments, tensors).Label();
}

std::optional<Lookup> LookupOf(const OpInfo& op, Arguments arguments,
                               absl::Span<const TensorShape> tensors) {
  const std::optional<IndexedRows>& rows = op.indexed_rows();
  if (!rows || rows->writes || tensors.size() < 2) return std::nullopt;
  const TensorShape& indices = tensors[1];
  if (tensors[0].slot != rows->table || indices.slot != rows->index ||
      (indices.dtype != c10::kLong && indices.dtype != c10::kInt)) {
    return std::nullopt;
  }
  int64_t dim = 0;
  switch (op.row().indexing) {
    case Indexing::kAlongDim:
      dim = arguments[1].toInt();
      break;
    case Indexing::kByList:
      dim = indices.position;
      break;
    case Indexing::kFlat:
      if (RankOf(tensors[0]) != 1) return std::nullopt;
      break;
    default:
      break;
  }
  if (dim < 0) dim += RankOf(tensors[0]);
  if (dim < 0 || dim >= RankOf(tensors[0])) return std::nullopt;
  return Lookup{dim, 1};
}

void ResizeArguments(const OpInfo& op, c10::IntArrayRef result_sizes,
                     Stack* arguments) {
  for (const char* name : {"size", "input_size", "input_sizes"}) {
    if (const auto slot = op.Find(name)) (*arguments)[*slot] = result_sizes;
  }
  // Group norm's number of samples.
  if (const auto slot = op.Find("N")) (*arguments)[*slot] = result_sizes[0];
}

}  // namespace nanhound
