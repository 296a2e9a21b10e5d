#include "tracer/ops/index_bounds.h"

namespace nanhound {
namespace {

class Collector {
 public:
  explicit Collector(const at::Tensor& self) : self_(self) {}

  void Add(size_t argument, const c10::IValue& indices,
           std::optional<int64_t> dim, bool wraps,
           std::optional<int64_t> ignored = std::nullopt) {
    if (dim && (*dim < -self_.dim() || *dim >= self_.dim())) return;
    if (dim && *dim < 0) *dim += self_.dim();
    if (!indices.isTensor()) return;
    const at::Tensor& tensor = indices.toTensor();
    if (!tensor.defined() || tensor.numel() == 0) return;
    if (tensor.scalar_type() != at::kLong && tensor.scalar_type() != at::kInt) {
      return;
    }
    const int64_t size = dim ? self_.size(*dim) : self_.numel();
    bounds_.push_back(
        {argument, tensor, wraps ? -size : 0, size, ignored, dim});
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
  if (op.Has(OpFact::kAssertsOnIndices)) return Asserts::kOnIndices;
  if (op.Has(OpFact::kAssertsOnValues)) {
    // A probability that is given as a number is checked on the host.
    const auto p = op.Find("p");
    const bool on_host = p && op.schema().arguments()[*p].type()->kind() ==
                                  c10::TypeKind::FloatType;
    return on_host ? Asserts::kNever : Asserts::kOnValues;
  }
  return op.Has(OpFact::kMayAssert) ? Asserts::kPerhaps : Asserts::kNever;
}

std::vector<IndexBounds> IndexBoundsOf(const OpInfo& op, Arguments arguments) {
  if (arguments.size() < 2 || !arguments[0].isTensor()) return {};
  const at::Tensor& self = arguments[0].toTensor();
  if (!self.defined()) return {};
  Collector bounds(self);
  const Indexing indexing = op.row().indexing;
  switch (indexing) {
    case Indexing::kNone:
      break;
    case Indexing::kByRow:
    case Indexing::kByRowWrapping:
      bounds.Add(1, arguments[1], 0, indexing == Indexing::kByRowWrapping);
      break;
    case Indexing::kByClass: {
      std::optional<int64_t> ignored;
      if (const auto at = op.Find("ignore_index")) {
        ignored = arguments[*at].toInt();
      }
      bounds.Add(1, arguments[1], self.dim() > 1 ? 1 : 0, /*wraps=*/false,
                 ignored);
      break;
    }
    case Indexing::kAlongDim:
    case Indexing::kAlongDimWrapping:
      if (!arguments[1].isInt() || arguments.size() < 3) break;
      bounds.Add(2, arguments[2], arguments[1].toInt(),
                 indexing == Indexing::kAlongDimWrapping);
      break;
    case Indexing::kFlat:
      bounds.Add(1, arguments[1], std::nullopt, /*wraps=*/true);
      break;
    case Indexing::kByList: {
      if (!arguments[1].isList()) break;
      int64_t dim = 0;
      for (const c10::IValue& index : arguments[1].toListRef()) {
        bounds.Add(1, index, dim, /*wraps=*/true);
        dim += DimsIndexedBy(index);
      }
      break;
    }
  }
  return bounds.Take();
}

}  // namespace nanhound
