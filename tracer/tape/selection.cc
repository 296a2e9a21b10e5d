#include "tracer/tape/selection.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/index.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "tracer/ops/argument_codec.h"
#include "tracer/ops/index_bounds.h"
#include "tracer/tape/tensor_facts.h"

namespace nanhound {
namespace {

// Below this, one copy of the whole is quicker than the ops that gather.
constexpr int64_t kLeastIndexedBytes = 1 << 20;

c10::ScalarType BitsOfSize(int64_t bytes) {
  switch (bytes) {
    case 1:
      return at::kByte;
    case 2:
      return at::kShort;
    case 4:
      return at::kInt;
    case 8:
      return at::kLong;
    default:
      return at::kComplexDouble;
  }
}

// One tensor or none for each leading dimension of the table, as `index` takes
// them. Empty if the op's indices cannot be put that way.
std::vector<at::Tensor> IndicesByDimension(const OpInfo& op,
                                           Arguments arguments) {
  if (op.Has(OpFact::kAdds) && arguments.size() > 1 &&
      arguments[1].isTensor() && arguments[1].toTensor().is_sparse()) {
    return arguments[1].toTensor()._indices().unbind();
  }
  if (!op.indexed_rows() || !op.indexed_rows()->writes) return {};
  const at::Tensor& table = arguments[0].toTensor();
  std::vector<at::Tensor> indices;
  size_t given = 0;
  ForEachTensor(arguments[op.indexed_rows()->index],
                [&](const at::Tensor&, int) { ++given; });
  const std::vector<IndexBounds> all = IndexBoundsOf(op, arguments);
  if (all.size() != given) return {};  // One is a mask.
  for (const IndexBounds& bounds : all) {
    if (!bounds.dim || !IsPlain(bounds.indices)) return {};
    const int64_t dim = c10::maybe_wrap_dim(*bounds.dim, table.dim());
    indices.resize(std::max<size_t>(indices.size(), dim + 1));
    indices[dim] = bounds.indices;
  }
  return indices;
}

}  // namespace

at::Tensor ViewOfRegion(const c10::Storage& storage, int64_t origin,
                        const Region& region) {
  c10::DimVector sizes;
  c10::DimVector strides;
  for (const Dim& dim : region.dims()) {
    sizes.push_back(dim.size);
    strides.push_back(dim.stride);
  }
  return ViewOf(storage, BitsOfSize(region.element_bytes), sizes, strides,
                (region.extent.begin - origin) / region.element_bytes);
}

Selection::Selection(const Region& region)
    : dtype_(BitsOfSize(region.element_bytes)),
      first_byte_(region.extent.begin),
      bytes_(region.bytes()) {
  for (const Dim& dim : region.dims()) {
    sizes_.push_back(dim.size);
    strides_.push_back(dim.stride);
  }
}

std::shared_ptr<const Selection> Selection::OfRowsWrittenBy(
    const OpInfo& op, Arguments arguments) {
  const at::Tensor& table = arguments[0].toTensor();
  const auto table_bytes = static_cast<int64_t>(table.nbytes());
  if (table_bytes < kLeastIndexedBytes) return nullptr;
  const std::vector<at::Tensor> indices = IndicesByDimension(op, arguments);
  if (indices.empty() || std::ssize(indices) > table.dim()) return nullptr;

  // For scatter, whole rows are more than it writes, which does no harm.
  double share = 1;
  c10::DimVector picked;
  for (size_t dim = 0; dim < indices.size(); ++dim) {
    if (!indices[dim].defined()) continue;
    const bool fits =
        indices[dim].is_cpu() || indices[dim].device() == table.device();
    if (!fits || !at::are_expandable(picked, indices[dim].sizes())) {
      return nullptr;
    }
    picked = at::infer_size_dimvector(picked, indices[dim].sizes());
    share /= table.size(dim);
  }
  share *= c10::multiply_integers(picked);
  if (share == 0 || share > 0.25) return nullptr;

  Selection rows;
  rows.dtype_ = BitsOfSize(table.element_size());
  rows.sizes_.assign(table.sizes().begin(), table.sizes().end());
  rows.strides_.assign(table.strides().begin(), table.strides().end());
  rows.first_byte_ = table.storage_offset() * table.element_size();
  rows.bytes_ = std::ceil(share * table_bytes);
  for (size_t dim = 0; dim < indices.size(); ++dim) {
    // A bad index must fail in the program's op, not in ours. This also makes
    // a copy, which the program cannot change.
    rows.indices_.push_back(
        indices[dim].defined()
            ? std::optional(
                  indices[dim].to(at::kLong).remainder(table.size(dim)))
            : std::nullopt);
  }
  return std::make_shared<Selection>(std::move(rows));
}

at::Tensor Selection::View(const c10::Storage& storage, int64_t origin) const {
  return ViewOf(storage, dtype_, sizes_, strides_,
                (first_byte_ - origin) / c10::elementSize(dtype_));
}

at::Tensor Selection::CopyRows(const at::Tensor& table,
                               Scanner& scanner) const {
  const at::Tensor rows = indices_.get(0).value_or(at::Tensor());
  const uint64_t row_bytes = table.nbytes() / table.size(0);
  const auto address = reinterpret_cast<uintptr_t>(table.const_data_ptr());
  if (indices_.size() != 1 || rows.device() != table.device() ||
      !rows.is_contiguous() || !table.is_contiguous() ||
      (address | row_bytes) % RowsItem::kAlignment != 0) {
    return {};
  }
  c10::DimVector sizes(rows.sizes());
  sizes.append(sizes_.begin() + 1, sizes_.end());
  at::Tensor copy = at::empty(sizes, table.options());
  const RowsItem item{copy.mutable_data_ptr(), table.const_data_ptr(),
                      rows.const_data_ptr<int64_t>(),
                      static_cast<uint64_t>(rows.numel()), row_bytes};
  return scanner.CopyRows(item, CurrentStream(table.device())).ok()
             ? copy
             : at::Tensor();
}

at::Tensor Selection::Gather(const c10::Storage& storage,
                             Scanner* scanner) const {
  const at::Tensor view = View(storage, 0);
  if (!is_indexed()) return view.clone(at::MemoryFormat::Contiguous);
  const at::Tensor copy = scanner ? CopyRows(view, *scanner) : at::Tensor();
  return copy.defined() ? copy : at::index(view, indices_);
}

void Selection::Scatter(const at::Tensor& gathered, const c10::Storage& storage,
                        int64_t origin) const {
  const at::Tensor view = View(storage, origin);
  is_indexed() ? view.index_put_(indices_, gathered) : view.copy_(gathered);
}

}  // namespace nanhound
