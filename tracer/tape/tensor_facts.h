// What a tensor says of itself, in the tape's terms. These read no element,
// keep no reference, and need no lock.
#ifndef NANHOUND_TRACER_TAPE_TENSOR_FACTS_H_
#define NANHOUND_TRACER_TAPE_TENSOR_FACTS_H_

#include <ATen/core/Tensor.h>

#include <optional>

#include "tracer/base/device.h"
#include "tracer/base/region.h"
#include "tracer/tape/tape.h"

namespace nanhound {

// Whether its elements lie in a storage that can be scanned.
[[gnu::always_inline]] inline bool IsPlain(const at::Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kWrappers(
      {Key::Python, Key::Functionalize, Key::ZeroTensor, Key::Batched,
       Key::FuncTorchBatched, Key::FuncTorchGradWrapper});
  const c10::DispatchKeySet keys = tensor.key_set();
  return keys.has(Key::Dense) && !keys.has_any(kWrappers) &&
         tensor.unsafeGetTensorImpl()->unsafe_storage() &&
         CanScan(tensor.device());
}

inline const c10::Storage& StorageOf(const at::Tensor& plain) {
  return plain.unsafeGetTensorImpl()->unsafe_storage();
}

inline bool CoversStorage(const at::Tensor& plain) {
  return plain.nbytes() == StorageOf(plain).nbytes() &&
         plain.is_non_overlapping_and_dense();
}

// Undefined unless it is an ordinary sparse tensor. It runs no op.
at::Tensor SparseValuesOf(const at::Tensor& tensor);

// Returns `visit(tensor)`, or for an ordinary sparse one, `visit(its values)`.
template <typename Visit>
decltype(auto) WithValuesOf(const at::Tensor& tensor, Visit&& visit) {
  // A second reference to a tensor may take the GIL.
  const at::Tensor values =
      tensor.is_sparse() ? SparseValuesOf(tensor) : at::Tensor();
  return visit(values.defined() ? values : tensor);
}

// Whether its memory can change or vanish with no op, as NumPy's can. One that
// has moved into shared memory has lost only its allocator.
inline bool IsBorrowed(const c10::Storage& storage) {
  return !storage.resizable() || storage.allocator() == nullptr;
}

// Whether it is a list with tensors in it, or one that could have them.
bool IsListOfTensors(const c10::IValue& value);
// For any other argument. What is not might keep a process group or a Python
// object alive.
bool IsSafeToKeep(const c10::IValue& value);

// How many references to `storage` are tensors' or the tracer's.
size_t HolderCount(const c10::StorageImpl& storage);

// Nothing if there are no elements to trace.
std::optional<Region> TracedRegionOf(const at::Tensor& tensor);

// Fills in the operand's dtype, layout and device, and returns the tensor's
// traced region.
std::optional<Region> DescribeTensor(const at::Tensor& tensor,
                                     Operand& operand);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_TAPE_TENSOR_FACTS_H_
