#include "tracer/provenance/bad_elements.h"

#include <ATen/ops/isfinite.h>

#include <algorithm>
#include <cmath>

#include "absl/functional/function_ref.h"

namespace nanhound {
namespace {

constexpr int64_t kPieceElements = 1 << 22;
constexpr size_t kMaxRanges = 32;

// Calls `visit` with consecutive pieces, in row-major order, until it is true.
bool AnyPiece(const at::Tensor& tensor,
              absl::FunctionRef<bool(const at::Tensor&)> visit) {
  if (tensor.numel() <= kPieceElements) return visit(Workable(tensor));
  const int64_t rows = tensor.size(0);
  const int64_t step = kPieceElements / (tensor.numel() / rows);
  for (int64_t row = 0; row < rows; row += std::max<int64_t>(step, 1)) {
    if (AnyPiece(step == 0 ? tensor.select(0, row)
                           : tensor.narrow(0, row, std::min(step, rows - row)),
                 visit)) {
      return true;
    }
  }
  return false;
}

std::optional<pb::Element> FirstWhere(
    const at::Tensor& tensor,
    absl::FunctionRef<at::Tensor(const at::Tensor&)> test) {
  int64_t position = 0;
  const bool found = AnyPiece(tensor, [&](const at::Tensor& piece) {
    const at::Tensor passes = test(piece).reshape({-1});
    const bool any = passes.any().item<bool>();
    position +=
        any ? passes.view(at::kByte).argmax().item<int64_t>() : piece.numel();
    return any;
  });
  if (!found) return std::nullopt;
  pb::Element element;
  element.mutable_index()->Resize(static_cast<int>(tensor.dim()), 0);
  for (int dim = element.index_size() - 1; dim >= 0; --dim) {
    element.set_index(dim, position % tensor.size(dim));
    position /= tensor.size(dim);
  }
  return element;
}

at::Tensor IsOfClass(const at::Tensor& piece, NonFiniteClass of) {
  if (of == kNan) return piece.isnan();
  if (piece.is_complex()) return piece.isinf();
  // An infinity of the other sign may only have been passed on.
  return of == kPosInf ? piece.isposinf() : piece.isneginf();
}

}  // namespace

at::Tensor Workable(const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kComplexHalf) {
    return tensor.to(at::kComplexFloat);
  }
  return c10::isFloat8Type(tensor.scalar_type()) ? tensor.to(at::kFloat)
                                                 : tensor;
}

bool IsFinite(const at::Tensor& tensor) {
  return !AnyPiece(tensor, [](const at::Tensor& piece) {
    return !at::isfinite(piece).all().item<bool>();
  });
}

std::optional<pb::Element> FirstBadElement(const at::Tensor& tensor,
                                           NonFiniteClass of) {
  std::optional<pb::Element> element = FirstWhere(
      tensor, [&](const at::Tensor& piece) { return IsOfClass(piece, of); });
  if (!element) return std::nullopt;
  for (const int64_t size : tensor.sizes()) element->add_sizes(size);
  int64_t finite = 0;
  AnyPiece(tensor, [&](const at::Tensor& piece) {
    finite += at::isfinite(piece).count_nonzero().item<int64_t>();
    return false;
  });
  element->set_bad(tensor.numel() - finite);
  element->set_value(ValueAt(tensor, *element));
  return element;
}

std::vector<IndexRange> BadRanges(const at::Tensor& tensor, int64_t dim,
                                  NonFiniteClass of) {
  const at::Tensor rows = tensor.transpose(0, dim);
  const int64_t row_elements = rows.numel() / rows.size(0);
  std::vector<IndexRange> ranges;
  int64_t position = 0;
  AnyPiece(rows, [&](const at::Tensor& piece) {
    // A piece holds whole rows, or a part of one.
    const int64_t count = std::max<int64_t>(piece.numel() / row_elements, 1);
    const at::Tensor bad =
        IsOfClass(piece, of).reshape({count, -1}).any(1).cpu();
    for (int64_t i = 0; i < count; ++i) {
      if (!bad.const_data_ptr<bool>()[i]) continue;
      const int64_t row = position / row_elements + i;
      if (ranges.empty() ||
          (row > ranges.back().end && ranges.size() < kMaxRanges)) {
        ranges.push_back({row, row});
      }
      ranges.back().end = row + 1;
    }
    position += piece.numel();
    return false;
  });
  return ranges;
}

std::optional<pb::Element> FirstElementBeyond(const at::Tensor& tensor,
                                              double limit) {
  return FirstWhere(tensor, [&](const at::Tensor& piece) {
    return piece.abs().gt(limit).logical_and_(at::isfinite(piece));
  });
}

double ValueAt(at::Tensor tensor, const pb::Element& element) {
  for (const int64_t index : element.index()) tensor = tensor.select(0, index);
  const auto value = Workable(tensor).item().toComplexDouble();
  return std::isfinite(value.real()) && value.imag() != 0 ? value.imag()
                                                          : value.real();
}

}  // namespace nanhound
