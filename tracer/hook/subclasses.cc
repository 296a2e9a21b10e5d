#include "tracer/hook/subclasses.h"

#include <algorithm>

#include "tracer/base/cpython.h"

namespace nanhound {
namespace {

bool IsSubclass(const at::Tensor& tensor) {
  return tensor.key_set().has(c10::DispatchKey::Python);
}

bool HasSubclass(Arguments values) {
  const std::vector<at::Tensor> tensors = TensorsOf(values);
  return std::any_of(tensors.begin(), tensors.end(), IsSubclass);
}

at::Tensor LocalTensor(const at::Tensor& tensor) {
  void* object = tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
  if (!IsSubclass(tensor) || object == nullptr) return tensor;
  const PythonScope python;
  void* local = PyObject_GetAttrString(object, "_local_tensor");
  void* address = local ? PyObject_GetAttrString(local, "_cdata") : nullptr;
  at::Tensor result =
      address ? TensorFromHandle(PyLong_AsVoidPtr(address)) : tensor;
  Py_DecRef(address);
  Py_DecRef(local);
  return result;
}

}  // namespace

Stack LocalTensors(Arguments values) {
  Stack local;
  for (const c10::IValue& value : values) {
    local.push_back(MapTensors(value, LocalTensor));
  }
  return local;
}

bool SeeThroughSubclasses(const OpInfo& op, Tracer& tracer, Stack* arguments,
                          bool* wrapped) {
  if (!HasSubclass(*arguments)) return true;
  if (op.type() != OpInfo::Type::kCompute) return false;
  if (op.is_pointwise() || op.is_foreach()) {
    Stack local = LocalTensors(*arguments);
    if (!HasSubclass(local)) {
      *arguments = std::move(local);
      *wrapped = true;
      return true;
    }
  }
  tracer.Miss("ops on tensor subclasses",
              "a NaN in one is found where it reaches a plain tensor", 1);
  return false;
}

}  // namespace nanhound
