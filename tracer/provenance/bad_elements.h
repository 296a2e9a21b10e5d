// Looks for non-finite elements in a restored tensor. The tensor may be a good
// part of the device's memory, so these work a piece at a time and allocate
// little. They wait for the device, and throw what LibTorch throws.
#ifndef NANHOUND_TRACER_PROVENANCE_BAD_ELEMENTS_H_
#define NANHOUND_TRACER_PROVENANCE_BAD_ELEMENTS_H_

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "proto/trace.pb.h"
#include "tracer/tape/operand_box.h"
#include "tracer/tape/taint.h"

namespace nanhound {

// The same values, in a dtype that comparisons and reductions support.
at::Tensor Workable(const at::Tensor& tensor);

bool IsFinite(const at::Tensor& tensor);

// The first element of that class, with the count of all non-finite ones.
std::optional<pb::Element> FirstBadElement(const at::Tensor& tensor,
                                           NonFiniteClass of);

// The indices along `dim` that hold an element of that class. If there are many
// ranges, the last covers all the rest.
std::vector<IndexRange> BadRanges(const at::Tensor& tensor, int64_t dim,
                                  NonFiniteClass of);

// The first finite element above `limit` in magnitude, with only its index.
std::optional<pb::Element> FirstElementBeyond(const at::Tensor& tensor,
                                              double limit);

// The value at the element's index. Of a complex one, the part that is worse.
double ValueAt(at::Tensor tensor, const pb::Element& element);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_PROVENANCE_BAD_ELEMENTS_H_
