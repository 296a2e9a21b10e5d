#include "tracer/tape/tensor_facts.h"

#include <ATen/SparseTensorImpl.h>

namespace nanhound {
namespace {

Region RegionOf(const c10::TensorImpl& impl) {
  const auto size = static_cast<int16_t>(impl.itemsize());
  const auto dtype = static_cast<int16_t>(impl.dtype().toScalarType());
  if (!impl.is_non_overlapping_and_dense()) {
    return Region::Of({impl.sizes().data(), impl.sizes().size()},
                      {impl.strides().data(), impl.strides().size()},
                      impl.storage_offset(), size, dtype);
  }
  const int64_t begin = impl.storage_offset() * size;
  return {{begin, begin + impl.numel() * size}, size, dtype};
}

// Of a plain tensor. Nothing if there are no elements to trace.
std::optional<Region> RegionIfAny(const c10::TensorImpl& impl) {
  if (impl.numel() == 0) return std::nullopt;
  Region region = RegionOf(impl);
  // FSDP frees a storage under its tensors, and torch.jit.load builds a meta
  // tensor from a CPU one whose storage has a size but no memory.
  c10::StorageImpl& storage = *impl.unsafe_storage().unsafeGetStorageImpl();
  if (region.extent.end > static_cast<int64_t>(storage.nbytes()) ||
      storage._mutable_data_ptr_no_checks().get() == nullptr ||
      storage.device_type() != impl.device_type()) {
    return std::nullopt;
  }
  return region;
}

// From torch 2.10 on, a Python object for a storage holds it too, but dies with
// the last tensor. Before, it holds it only while the program has that object.
template <typename Slot>
bool IsHeldByItsPythonObject(const Slot& slot) {
  if constexpr (requires { slot.load_pyobj(); }) {
    return slot.load_pyobj() != nullptr;
  } else {
    return false;
  }
}

}  // namespace

size_t HolderCount(const c10::StorageImpl& storage) {
  const bool wrapped = IsHeldByItsPythonObject(*storage.pyobj_slot());
  return c10::raw::intrusive_ptr::use_count(
             const_cast<c10::StorageImpl*>(&storage)) -
         (wrapped ? 1 : 0);
}

at::Tensor SparseValuesOf(const at::Tensor& tensor) {
  if (!tensor.is_sparse()) return {};
  const auto* sparse =
      dynamic_cast<const at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
  return sparse != nullptr ? sparse->values() : at::Tensor();
}

bool IsListOfTensors(const c10::IValue& value) {
  if (!value.isList()) return false;
  const auto items = value.toListRef();
  return !items.empty() &&
         (items[0].isTensor() || items[0].isNone() || items[0].isTensorList());
}

bool IsSafeToKeep(const c10::IValue& value) {
  if (value.isList()) {
    return value.toListRef().empty() || IsSafeToKeep(value.toListRef()[0]);
  }
  return value.isNone() || value.isInt() || value.isBool() ||
         value.isDouble() || value.isTensor() || value.isDevice() ||
         value.isString() || value.isComplexDouble() || value.isGenerator();
}

std::optional<Region> TracedRegionOf(const at::Tensor& tensor) {
  if (!IsPlain(tensor)) return std::nullopt;
  return RegionIfAny(*tensor.unsafeGetTensorImpl());
}

std::optional<Region> DescribeTensor(const at::Tensor& tensor,
                                     Operand& operand) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  operand.dtype = tensor.scalar_type();
  operand.opaque = !IsPlain(tensor);
  if (operand.opaque) return std::nullopt;
  const c10::IntArrayRef sizes = impl.sizes();
  const c10::IntArrayRef strides = impl.strides();
  operand.shape.resize_for_overwrite(2 * sizes.size());
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    operand.shape[dim] = sizes[dim];
    operand.shape[sizes.size() + dim] = strides[dim];
  }
  operand.offset = impl.storage_offset();
  operand.device = impl.device();
  operand.stream = CurrentStream(operand.device);
  operand.conjugate = impl.is_conj();
  operand.negative = impl.is_neg();
  operand.borrowed = IsBorrowed(impl.unsafe_storage());
  return RegionIfAny(impl);
}

}  // namespace nanhound
