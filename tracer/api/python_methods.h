// The Python package calls the tracer several times a step, with hundreds of
// tensors. Through ctypes that would be a third of what a small step costs to
// watch. So this makes a built-in function of Python from a C++ one.
//
//   C++                              Python
//   bool, integers, enums, double    the same
//   const char*                      bytes; None for null, as a result
//   other pointers                   int; None for null, as a result
//   const at::Tensor&                a tensor; None for an undefined one
//   Tensors, Integers                a list
//   PythonObject                     anything; a new reference, as a result
//
// Arguments are lent for the call. A wrong one raises TypeError, and a C++
// exception raises RuntimeError.
#ifndef NANHOUND_TRACER_API_PYTHON_METHODS_H_
#define NANHOUND_TRACER_API_PYTHON_METHODS_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <exception>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "tracer/base/cpython.h"
#include "tracer/hook/borrowed_values.h"

namespace nanhound {

using Tensors = absl::Span<const at::Tensor>;
using Integers = absl::Span<const int64_t>;
struct PythonObject {
  void* object = nullptr;
};

// A PyMethodDef with METH_FASTCALL, which the stable ABI fixes.
struct PythonMethod {
  const char* name;
  void* (*call)(void* self, void* const* arguments, ssize_t count);
  int flags = 0x80;
  const char* doc = nullptr;
};

// Each *_api.cc file lists its own. They last as long as the process.
absl::Span<PythonMethod> SessionMethods();
absl::Span<PythonMethod> LoopMethods();
absl::Span<PythonMethod> ModuleMethods();
absl::Span<PythonMethod> OptimizerMethods();
absl::Span<PythonMethod> GraphMethods();
absl::Span<PythonMethod> CudaGraphMethods();

namespace python {

bool IsTensor(void* object);
// Null, with an error set, if the object is neither a tensor nor None.
c10::TensorImpl* ImplOf(void* object);

// Each of these sets Python's error if it cannot convert the object.
template <typename Value>
struct Argument {
  explicit Argument(void* object) {
    if constexpr (std::is_same_v<Value, PythonObject>) {
      value = {object};
    } else if constexpr (std::is_same_v<Value, const char*>) {
      value = PyBytes_AsString(object);
    } else if constexpr (std::is_pointer_v<Value>) {
      value = reinterpret_cast<Value>(PyLong_AsVoidPtr(object));
    } else if constexpr (std::is_floating_point_v<Value>) {
      value = PyFloat_AsDouble(object);
    } else {
      value = static_cast<Value>(PyLong_AsSsize_t(object));
    }
  }
  Value value;
};

template <>
struct Argument<const at::Tensor&> {
  explicit Argument(void* object) {
    if (c10::TensorImpl* tensor = ImplOf(object)) value = Borrow(tensor);
  }
  Argument(const Argument&) = delete;
  ~Argument() { value.unsafeReleaseTensorImpl(); }
  at::Tensor value;
};

template <>
struct Argument<Tensors> {
  explicit Argument(void* list);
  Argument(const Argument&) = delete;
  ~Argument() {
    for (at::Tensor& tensor : value) tensor.unsafeReleaseTensorImpl();
  }
  absl::InlinedVector<at::Tensor, 8> value;
};

template <>
struct Argument<Integers> {
  explicit Argument(void* list);
  std::vector<int64_t> value;
};

inline void* None() {
  Py_IncRef(&_Py_NoneStruct);
  return &_Py_NoneStruct;
}

template <typename Value>
void* ObjectOf(Value value) {
  if constexpr (std::is_same_v<Value, PythonObject>) {
    return value.object;
  } else if constexpr (std::is_same_v<Value, const char*>) {
    return value ? PyBytes_FromString(value) : None();
  } else if constexpr (std::is_pointer_v<Value>) {
    return value ? PyLong_FromVoidPtr(value) : None();
  } else {
    return PyLong_FromSsize_t(static_cast<ssize_t>(value));
  }
}

template <auto kFunction, bool kMayWait>
struct Caller;

template <typename Result, typename... Values, Result (*kFunction)(Values...),
          bool kMayWait>
struct Caller<kFunction, kMayWait> {
  static void* Call(void*, void* const* objects, ssize_t count) {
    try {
      if (count == sizeof...(Values))
        return Convert(objects, std::index_sequence_for<Values...>());
      PyErr_BadArgument();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  }

 private:
  template <size_t... kIndices>
  static void* Convert([[maybe_unused]] void* const* objects,
                       std::index_sequence<kIndices...>) {
    const std::tuple<Argument<Values>...> arguments(objects[kIndices]...);
    if (PyErr_Occurred() != nullptr) return nullptr;
    std::conditional_t<std::is_void_v<Result>, bool, Result> result = {};
    std::exception_ptr error;
    void* thread = kMayWait ? PyEval_SaveThread() : nullptr;
    try {
      if constexpr (std::is_void_v<Result>) {
        kFunction(std::get<kIndices>(arguments).value...);
      } else {
        result = kFunction(std::get<kIndices>(arguments).value...);
      }
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    // Not in a destructor: as Python exits, this ends a daemon thread by
    // unwinding it.
    if (thread != nullptr) PyEval_RestoreThread(thread);
    if (error) std::rethrow_exception(error);
    return std::is_void_v<Result> ? None() : ObjectOf(result);
  }
};

}  // namespace python

// It gives up the GIL while it runs.
template <auto kFunction>
constexpr PythonMethod MayWait(const char* name) {
  return {name, python::Caller<kFunction, true>::Call};
}

// It keeps the GIL: giving that up could cost a thread switch on each call.
template <auto kFunction>
constexpr PythonMethod NeverWaits(const char* name) {
  return {name, python::Caller<kFunction, false>::Call};
}

}  // namespace nanhound

#endif  // NANHOUND_TRACER_API_PYTHON_METHODS_H_
