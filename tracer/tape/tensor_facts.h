// What a tensor says of itself, in the tape's terms. These read no element,
// keep no reference, and need no lock.
#ifndef NANHOUND_TRACER_TAPE_TENSOR_FACTS_H_
#define NANHOUND_TRACER_TAPE_TENSOR_FACTS_H_

#include <ATen/core/Tensor.h>

#include <optional>

#include "tracer/base/region.h"
#include "tracer/tape/tape.h"

namespace nanhound {

// Whether its elements lie in a storage that can be scanned.
bool IsPlain(const at::Tensor& tensor);

inline const c10::Storage& StorageOf(const at::Tensor& plain) {
  return plain.unsafeGetTensorImpl()->unsafe_storage();
}

// Nothing if there are no elements to trace.
std::optional<Region> TracedRegionOf(const at::Tensor& tensor);

// Fills in the operand's dtype, layout and device, and returns the tensor's
// traced region.
std::optional<Region> DescribeTensor(const at::Tensor& tensor,
                                     Operand& operand);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_TAPE_TENSOR_FACTS_H_
