// Calls of modules. A small model makes one for every three ops, so all that
// each call needs is done here and not in Python. See api_support.h.
#include "tracer/api/api_support.h"
#include "tracer/base/locks.h"
#include "tracer/site/site_table.h"
#include "tracer/site/stack_capture.h"
#include "tracer/site/thread_state.h"

namespace nanhound {
namespace module_api {

// Python's objects. They are set once, and never freed.
struct Hooks {
  void* original = nullptr;
  void* learn = nullptr;
  void* check_output = nullptr;
  void* note_output = nullptr;
  // The names of attributes. Null unless `original` is torch's own.
  void* call_impl = nullptr;
  void* compiled_call_impl = nullptr;
} hooks;

// By the address of the module's object.
auto& ids ABSL_GUARDED_BY(TableMutex()) =
    *new absl::flat_hash_map<void*, uint32_t>;

// `code` is that of the function that stands in for the `original` __call__,
// and calls CallModule(). learn(module) may name the module. The other two get
// check_output(module, result) and note_output(id, result).
void HookModules(PythonObject code, PythonObject original, bool is_torchs,
                 PythonObject learn, PythonObject check_output,
                 PythonObject note_output) {
  SetModuleCallCode(code.object);
  for (const PythonObject kept : {original, learn, check_output, note_output})
    Py_IncRef(kept.object);
  hooks = {original.object, learn.object, check_output.object,
           note_output.object};
  if (!is_torchs) return;
  hooks.call_impl = PyUnicode_InternFromString("_call_impl");
  hooks.compiled_call_impl = PyUnicode_InternFromString("_compiled_call_impl");
}

void NameModule(void* module, const char* path, const char* type) {
  const uint32_t id = SiteTable::Get().InternName(path, type);
  const Lock lock(TableMutex());
  ids[module] = id;
}

void ForgetModule(void* module) {
  const Lock lock(TableMutex());
  ids.erase(module);
}

uint32_t IdOf(void* module, uint32_t otherwise) {
  const Lock lock(TableMutex());
  const auto found = ids.find(module);
  return found == ids.end() ? otherwise : found->second;
}

// False if it raised.
bool CallHook(void* hook, void* first, void* second = nullptr) {
  void* result = PyObject_CallFunctionObjArgs(hook, first, second, nullptr);
  Py_DecRef(result);
  return result != nullptr;
}

// A new reference, or null with an error set. Torch's own __call__ only passes
// the call on, so leaving it out makes up for the frame of its stand-in.
void* CalleeOf(void* module) {
  if (hooks.call_impl != nullptr) {
    void* compiled = PyObject_GetAttr(module, hooks.compiled_call_impl);
    if (compiled == nullptr) return nullptr;
    Py_DecRef(compiled);
    if (compiled == &_Py_NoneStruct)
      return PyObject_GetAttr(module, hooks.call_impl);
  }
  return PyMethod_New(hooks.original, module);
}

void* Invoke(void* module, void* args, void* kwargs) {
  void* callee = CalleeOf(module);
  if (callee == nullptr) return nullptr;
  // Python has counted this function towards its limit on recursion.
  Py_LeaveRecursiveCall();
  void* result = PyObject_Call(callee, args, kwargs);
  if (Py_EnterRecursiveCall("") != 0) Py_DecRef(std::exchange(result, nullptr));
  Py_DecRef(callee);
  return result;
}

[[gnu::noinline]] void EnterOutermost(uint32_t id, ThreadState& thread) {
  thread.trains = true;
  thread.call = ++CallsByModule()[id];
  thread.first_ops = kFirstOpsOfModel;
  // An optimizer that raised has not said that it was done.
  if (thread.activity == Activity::kOptimizer)
    thread.activity = Activity::kNone;
}

[[gnu::noinline]] bool NoteOutput(uint32_t id, void* result) {
  void* number = PyLong_FromSsize_t(id);
  const bool went_well = number && CallHook(hooks.note_output, number, result);
  Py_DecRef(number);
  return went_well;
}

// Takes the module, its args and its kwargs; whether the step is sampled; and
// whether there has been a backward pass. Gives what the module does.
void* CallModule(void* /*self*/, void* const* objects, ssize_t /*count*/) {
  void* module = objects[0];
  ThreadState& thread = ThisThread();
  const uint32_t outer = thread.module;
  // One that is made on the fly inside another counts as that one.
  uint32_t id = IdOf(module, outer);
  if (id == 0) [[unlikely]] {
    if (!CallHook(hooks.learn, module)) return nullptr;
    id = IdOf(module, 0);
  }
  if (outer == 0) EnterOutermost(id, thread);
  EnterModuleCall(thread.stacks);
  thread.module = id;
  void* result = Invoke(module, objects[1], objects[2]);
  thread.module = outer;
  LeaveModuleCall(thread.stacks);
  if (result == nullptr) return nullptr;

  const bool is_sampled = objects[3] == &_Py_TrueStruct;
  const bool is_checked = outer == 0 && objects[4] != &_Py_TrueStruct;
  if ((is_sampled && !NoteOutput(id, result)) ||
      (is_checked && !CallHook(hooks.check_output, module, result))) {
    Py_DecRef(std::exchange(result, nullptr));
  }
  return result;
}

void NoteModuleOutput(uint32_t module, const at::Tensor& output) {
  WithSession(
      [&](Session& session) { session.NoteModuleOutput(module, output); });
}

constinit PythonMethod methods[] = {
    NeverWaits<HookModules>("hook_modules"),
    NeverWaits<NameModule>("name_module"),
    NeverWaits<ForgetModule>("forget_module"),
    {"call_module", CallModule},
    MayWait<NoteModuleOutput>("note_module_output"),
};

}  // namespace module_api

absl::Span<PythonMethod> ModuleMethods() { return module_api::methods; }

}  // namespace nanhound
