// The Python package's way in. See python_methods.h.
#include <algorithm>
#include <cstring>

#include "tracer/api/python_methods.h"
#include "tracer/include/nanhound/nanhound.h"

namespace nanhound {
namespace {

// These are guarded by the GIL.
void* tensor_type = nullptr;
void* find_offset = nullptr;
ssize_t impl_offset = -1;

}  // namespace

bool python::IsTensor(void* object) {
  void* type = PyObject_Type(object);
  const bool is_tensor = PyType_IsSubtype(type, tensor_type) != 0;
  Py_DecRef(type);
  return is_tensor;
}

c10::TensorImpl* python::ImplOf(void* object) {
  if (object == &_Py_NoneStruct) return c10::UndefinedTensorImpl::singleton();
  if (!IsTensor(object)) {
    PyErr_BadArgument();
    return nullptr;
  }
  if (impl_offset < 0) [[unlikely]] {
    if (PyErr_Occurred() != nullptr) return nullptr;
    void* offset = PyObject_CallFunctionObjArgs(find_offset, object, nullptr);
    if (offset == nullptr) return nullptr;
    impl_offset = PyLong_AsSsize_t(offset);
    Py_DecRef(offset);
  }
  void* tensor = nullptr;
  std::memcpy(&tensor, static_cast<char*>(object) + impl_offset, sizeof(void*));
  return static_cast<c10::TensorImpl*>(tensor);
}

python::Argument<Tensors>::Argument(void* list) {
  const ssize_t count = PyList_Size(list);
  value.reserve(std::max<ssize_t>(count, 0));
  for (ssize_t i = 0; i < count; ++i) {
    if (c10::TensorImpl* tensor = ImplOf(PyList_GetItem(list, i)))
      value.push_back(Borrow(tensor));
  }
}

python::Argument<Integers>::Argument(void* list) {
  const ssize_t count = PyList_Size(list);
  value.reserve(std::max<ssize_t>(count, 0));
  for (ssize_t i = 0; i < count; ++i)
    value.push_back(PyLong_AsSsize_t(PyList_GetItem(list, i)));
}

// Makes each method an attribute of `owner`. `offset_in(tensor)` says where an
// object of `tensors` has its TensorImpl*. The caller keeps both alive, and
// holds the GIL.
NANHOUND_API void nanhound_add_methods(void* owner, void* tensors,
                                       void* offset_in) {
  tensor_type = tensors;
  find_offset = offset_in;
  for (const absl::Span<PythonMethod> methods :
       {SessionMethods(), LoopMethods(), ModuleMethods(), OptimizerMethods(),
        GraphMethods(), CudaGraphMethods()}) {
    for (PythonMethod& method : methods) {
      void* function = PyCFunction_NewEx(&method, nullptr, nullptr);
      if (function == nullptr) return;
      PyObject_SetAttrString(owner, method.name, function);
      Py_DecRef(function);
    }
  }
}

}  // namespace nanhound
