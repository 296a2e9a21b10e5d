#include "tracer/ops/index_bounds.h"

#include "tracer/ops/word_set.h"

namespace nanhound {
namespace {

// Each group takes `self`, or the table, first.
constexpr char kByRow[] =
    "embedding _embedding_bag _embedding_bag_forward_only";
constexpr char kByClass[] =
    "nll_loss_forward nll_loss2d_forward multi_margin_loss";
constexpr char kAlongDim[] =
    "index_select gather scatter scatter_add scatter_reduce index_add "
    "index_copy index_reduce index_fill";
constexpr char kFlat[] = "take put";
constexpr char kByList[] =
    "index _unsafe_index index_put _index_put_impl _unsafe_index_put";

class Collector {
 public:
  explicit Collector(const at::Tensor& self) : self_(self) {}

  void Add(size_t argument, const c10::IValue& indices, int64_t size,
           bool wraps, std::optional<int64_t> ignored = std::nullopt) {
    if (!indices.isTensor()) return;
    const at::Tensor& tensor = indices.toTensor();
    if (!tensor.defined() || tensor.numel() == 0) return;
    if (tensor.scalar_type() != at::kLong && tensor.scalar_type() != at::kInt) {
      return;
    }
    bounds_.push_back({argument, tensor, wraps ? -size : 0, size, ignored});
  }

  void AddAlong(int64_t dim, size_t argument, const c10::IValue& indices,
                bool wraps, std::optional<int64_t> ignored = std::nullopt) {
    if (dim < -self_.dim() || dim >= self_.dim()) return;
    Add(argument, indices, self_.size(dim), wraps, ignored);
  }

  std::vector<IndexBounds> Take() { return std::move(bounds_); }

 private:
  const at::Tensor& self_;
  std::vector<IndexBounds> bounds_;
};

int64_t DimsIndexedBy(const c10::IValue& index) {
  if (!index.isTensor() || !index.toTensor().defined()) return 1;
  const c10::ScalarType dtype = index.toTensor().scalar_type();
  return dtype == at::kBool || dtype == at::kByte ? index.toTensor().dim() : 1;
}

}  // namespace

Asserts HowItAsserts(const OpInfo& op) {
  if (!op.is_aten()) return Asserts::kPerhaps;
  for (const char* group : {kByRow, kByClass, kAlongDim, kFlat, kByList}) {
    if (IsOneOf(op.stem(), group)) return Asserts::kOnIndices;
  }
  if (IsOneOf(op.stem(), "binary_cross_entropy multinomial poisson") ||
      (op.stem() == "bernoulli" && op.schema().overload_name() != "float" &&
       op.schema().overload_name() != "p")) {
    return Asserts::kOnValues;
  }
  return IsOneOf(op.stem(),
                 "_assert_async repeat_interleave masked_scatter max_unpool2d "
                 "max_unpool3d multilabel_margin_loss_forward _ctc_loss "
                 "embedding_renorm _grouped_mm")
             ? Asserts::kPerhaps
             : Asserts::kNever;
}

std::vector<IndexBounds> IndexBoundsOf(const OpInfo& op, Arguments arguments) {
  if (arguments.size() < 2 || !arguments[0].isTensor()) return {};
  const at::Tensor& self = arguments[0].toTensor();
  if (!self.defined()) return {};
  Collector bounds(self);
  if (arguments[1].isList()) {
    int64_t dim = 0;
    for (const c10::IValue& index : arguments[1].toListRef()) {
      bounds.AddAlong(dim, 1, index, /*wraps=*/true);
      dim += DimsIndexedBy(index);
    }
  } else if (arguments[1].isInt() && arguments.size() > 2) {
    bounds.AddAlong(arguments[1].toInt(), 2, arguments[2],
                    /*wraps=*/op.stem() == "index_fill");
  } else if (IsOneOf(op.stem(), kByRow)) {
    bounds.AddAlong(0, 1, arguments[1], /*wraps=*/false);
  } else if (IsOneOf(op.stem(), kFlat)) {
    bounds.Add(1, arguments[1], self.numel(), /*wraps=*/true);
  } else if (IsOneOf(op.stem(), kByClass)) {
    std::optional<int64_t> ignored;
    if (const auto at = op.Find("ignore_index")) {
      ignored = arguments[*at].toInt();
    }
    bounds.AddAlong(self.dim() > 1 ? 1 : 0, 1, arguments[1], /*wraps=*/false,
                    ignored);
  }
  return bounds.Take();
}

}  // namespace nanhound
