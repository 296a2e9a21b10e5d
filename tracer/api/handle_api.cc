// A compiled step hands over a thousand tensors, and asking each for its
// `_cdata` in Python would be a tenth of what watching it costs. See
// api_support.h.
#include <cstring>

#include "tracer/base/cpython.h"
#include "tracer/include/nanhound/nanhound.h"

extern "C" {
NANHOUND_WEAK ssize_t PyList_Size(void* list);
NANHOUND_WEAK void* PyList_GetItem(void* list, ssize_t index);
NANHOUND_WEAK void* PyBytes_FromStringAndSize(const char* bytes, ssize_t size);
NANHOUND_WEAK void* PyObject_Type(void* object);
NANHOUND_WEAK int PyType_IsSubtype(void* type, void* base);
NANHOUND_WEAK int PyErr_BadArgument();
}

namespace nanhound {
namespace {

ssize_t handle_offset = 0;

void* ReadHandles(void* tensor_type, void* list) {
  constexpr ssize_t kBytes = sizeof(void*);
  const ssize_t count = PyList_Size(list);
  void* handles =
      count < 0 ? nullptr : PyBytes_FromStringAndSize(nullptr, count * kBytes);
  if (handles == nullptr) return nullptr;
  char* out = PyBytes_AsString(handles);
  for (ssize_t i = 0; i < count; ++i) {
    void* tensor = PyList_GetItem(list, i);
    void* type = PyObject_Type(tensor);
    const bool is_tensor = PyType_IsSubtype(type, tensor_type) != 0;
    Py_DecRef(type);
    if (!is_tensor) {
      Py_DecRef(handles);
      PyErr_BadArgument();
      return nullptr;
    }
    std::memcpy(out + i * kBytes, static_cast<char*>(tensor) + handle_offset,
                kBytes);
  }
  return handles;
}

}  // namespace

// Returns a Python function that takes a list of tensors and gives their
// handles as bytes, or raises TypeError. An object of `tensor_type` has its
// handle `offset` bytes in.
NANHOUND_API void* nanhound_handle_reader(void* tensor_type, ssize_t offset) {
  static PythonMethodOfOne method{"read_handles", ReadHandles};
  handle_offset = offset;
  return PyCFunction_NewEx(&method, tensor_type, nullptr);
}

}  // namespace nanhound
