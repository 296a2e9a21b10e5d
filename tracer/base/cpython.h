// The few CPython functions that the tracer calls. They are weak and take
// opaque pointers, so one binary serves every Python from 3.10 on, and C++
// programs, where they are all null.
#ifndef NANHOUND_TRACER_BASE_CPYTHON_H_
#define NANHOUND_TRACER_BASE_CPYTHON_H_

#include <sys/types.h>

#define NANHOUND_WEAK __attribute__((weak, visibility("default")))

extern "C" {
NANHOUND_WEAK int Py_IsInitialized();
NANHOUND_WEAK const char* Py_GetVersion();
NANHOUND_WEAK void Py_IncRef(void* object);
NANHOUND_WEAK void Py_DecRef(void* object);
NANHOUND_WEAK int PyGILState_Check();
NANHOUND_WEAK int PyGILState_Ensure();
NANHOUND_WEAK void PyGILState_Release(int state);
NANHOUND_WEAK void* PyGILState_GetThisThreadState();
NANHOUND_WEAK void* PyEval_SaveThread();
NANHOUND_WEAK void PyEval_RestoreThread(void* thread);
NANHOUND_WEAK void* PyThreadState_GetFrame(void* thread);
NANHOUND_WEAK void* PyFrame_GetBack(void* frame);
NANHOUND_WEAK void* PyFrame_GetCode(void* frame);
NANHOUND_WEAK int PyFrame_GetLasti(void* frame);  // Null before 3.11.
NANHOUND_WEAK int PyFrame_GetLineNumber(void* frame);
NANHOUND_WEAK void* PyObject_GetAttrString(void* object, const char* name);
NANHOUND_WEAK void* PyUnicode_EncodeFSDefault(void* text);
NANHOUND_WEAK char* PyBytes_AsString(void* bytes);
NANHOUND_WEAK void* PyBytes_FromString(const char* text);
NANHOUND_WEAK int PyObject_SetAttrString(void* object, const char* name,
                                         void* value);
NANHOUND_WEAK void* PyObject_CallFunctionObjArgs(void* function, ...);
NANHOUND_WEAK void* PyObject_Call(void* function, void* args, void* kwargs);
NANHOUND_WEAK void* PyObject_GetAttr(void* object, void* name);
NANHOUND_WEAK void* PyUnicode_InternFromString(const char* text);
NANHOUND_WEAK void* PyMethod_New(void* function, void* self);
NANHOUND_WEAK int Py_EnterRecursiveCall(const char* where);
NANHOUND_WEAK void Py_LeaveRecursiveCall();
NANHOUND_WEAK void* PyObject_Type(void* object);
NANHOUND_WEAK int PyType_IsSubtype(void* type, void* base);
NANHOUND_WEAK ssize_t PyList_Size(void* list);
NANHOUND_WEAK void* PyList_GetItem(void* list, ssize_t index);
NANHOUND_WEAK void* PyList_New(ssize_t size);
NANHOUND_WEAK int PyList_Append(void* list, void* item);
NANHOUND_WEAK void* PyDict_GetItem(void* dict, void* key);
NANHOUND_WEAK double PyFloat_AsDouble(void* number);
NANHOUND_WEAK void* PyLong_FromVoidPtr(void* pointer);
NANHOUND_WEAK void* PyLong_AsVoidPtr(void* number);
NANHOUND_WEAK void* PyLong_FromSsize_t(ssize_t number);
NANHOUND_WEAK ssize_t PyLong_AsSsize_t(void* number);
NANHOUND_WEAK void* PyCFunction_NewEx(void* method, void* self, void* module);
NANHOUND_WEAK void PyErr_Fetch(void** type, void** value, void** traceback);
NANHOUND_WEAK void PyErr_Restore(void* type, void* value, void* traceback);
NANHOUND_WEAK void* PyErr_Occurred();
NANHOUND_WEAK void PyErr_Clear();
NANHOUND_WEAK int PyErr_BadArgument();
NANHOUND_WEAK void PyErr_SetString(void* type, const char* message);
NANHOUND_WEAK extern char PyFloat_Type;
NANHOUND_WEAK extern char PyLong_Type;
NANHOUND_WEAK extern void* PyExc_RuntimeError;
// NOLINTNEXTLINE(bugprone-reserved-identifier): it is None.
NANHOUND_WEAK extern char _Py_NoneStruct;
// NOLINTNEXTLINE(bugprone-reserved-identifier): it is True.
NANHOUND_WEAK extern char _Py_TrueStruct;
}

namespace nanhound {

inline bool ProcessRunsPython() {
  return Py_IsInitialized != nullptr && Py_IsInitialized() != 0;
}

inline bool ThreadRunsPython() {
  return ProcessRunsPython() && PyGILState_GetThisThreadState() != nullptr;
}

// Holds the GIL, and leaves the thread's pending Python error as it found it.
class PythonScope {
 public:
  PythonScope() : state_(PyGILState_Ensure()) {
    PyErr_Fetch(&type_, &value_, &traceback_);
  }
  PythonScope(const PythonScope&) = delete;
  PythonScope& operator=(const PythonScope&) = delete;
  ~PythonScope() {
    PyErr_Restore(type_, value_, traceback_);
    PyGILState_Release(state_);
  }

 private:
  int state_;
  void* type_ = nullptr;
  void* value_ = nullptr;
  void* traceback_ = nullptr;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_BASE_CPYTHON_H_
