// `cache[:, t] = k` and `table[rows] = x` write a few elements spread over a
// large storage. Saving or scanning all that lies between them would cost the
// whole storage at each write, so they are gathered.
#ifndef NANHOUND_TRACER_TAPE_SELECTION_H_
#define NANHOUND_TRACER_TAPE_SELECTION_H_

#include <ATen/core/List.h>
#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <optional>

#include "kernels/scanner.h"
#include "tracer/base/region.h"
#include "tracer/ops/op_info.h"

namespace nanhound {

// The region's elements, in a storage whose first byte is byte `origin` of the
// region's own. Their dtype only keeps the bits.
at::Tensor ViewOfRegion(const c10::Storage& storage, int64_t origin,
                        const Region& region);

// Some elements of a storage. It holds no data but indices. Its methods run
// ops on the current stream, and throw what those throw.
class Selection {
 public:
  // All of a region with gaps.
  explicit Selection(const Region& region);
  // The rows that an in-place op writes in its first argument, which must be
  // plain. Null unless they are a small part of a large tensor.
  static std::shared_ptr<const Selection> OfRowsWrittenBy(const OpInfo& op,
                                                          Arguments arguments);

  bool is_indexed() const { return !indices_.empty(); }
  // Of what Gather() returns. A row that is indexed twice counts twice.
  int64_t bytes() const { return bytes_; }

  // A dense copy of the elements. `scanner` is the device's, or null.
  at::Tensor Gather(const c10::Storage& storage, Scanner* scanner) const;
  // Puts such a copy back. `origin` is as for ViewOfRegion().
  void Scatter(const at::Tensor& gathered, const c10::Storage& storage,
               int64_t origin) const;

 private:
  Selection() = default;
  at::Tensor View(const c10::Storage& storage, int64_t origin) const;
  // Undefined unless they are whole rows that a scanner can copy.
  at::Tensor CopyRows(const at::Tensor& table, Scanner& scanner) const;

  c10::ScalarType dtype_ = at::kByte;  // Integer, so that no bit changes.
  c10::DimVector sizes_;
  c10::DimVector strides_;
  int64_t first_byte_ = 0;
  int64_t bytes_ = 0;
  c10::List<std::optional<at::Tensor>> indices_;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_TAPE_SELECTION_H_
