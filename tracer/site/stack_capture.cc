#include "tracer/site/stack_capture.h"

#include <dlfcn.h>
#include <torch/csrc/profiler/unwind/unwind.h>

#include <atomic>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/container/inlined_vector.h"
#include "absl/hash/hash.h"
#include "absl/numeric/int128.h"
#include "absl/strings/match.h"
#include "proto/base/text.h"
#include "tracer/base/cpython.h"
#include "tracer/base/locks.h"
#include "tracer/site/interpreter_frames.h"
#include "tracer/site/site_table.h"

namespace nanhound {
namespace {

constexpr int kMaxFrames = 256;

// The code of torch.autograd's way into the engine, once a stack has shown it.
std::atomic<uintptr_t> engine_entry = 0;

std::atomic<uintptr_t> module_call_code = 0;
std::atomic<uint64_t> module_call_epoch = 0;

// The frames from a module call outwards, which stay as they are until that
// module is left.
struct OuterFrames {
  void* module_call = nullptr;  // Null until a stack has been taken inside it.
  uint64_t key = 0;
};
struct ModuleCalls {
  std::vector<OuterFrames> entered;  // Outermost first.
  uint64_t epoch = 0;
};

ModuleCalls& ThreadsModuleCalls() {
  thread_local ModuleCalls calls;
  if (calls.epoch != module_call_epoch) calls = {.epoch = module_call_epoch};
  return calls;
}

std::string TextAttribute(void* object, const char* name) {
  void* text = PyObject_GetAttrString(object, name);
  void* bytes = text ? PyUnicode_EncodeFSDefault(text) : nullptr;
  std::string result = bytes ? ValidUtf8(PyBytes_AsString(bytes)) : "";
  Py_DecRef(bytes);
  Py_DecRef(text);
  return result;
}

uintptr_t AddressOf(void* code) { return reinterpret_cast<uintptr_t>(code); }

// It runs for each frame of each op, where absl::HashOf is too slow.
uint64_t Mix(uint64_t key, uint64_t word) {
  const absl::uint128 product = absl::uint128(key + word) * 0x9e3779b97f4a7c15;
  return absl::Uint128High64(product) ^ absl::Uint128Low64(product);
}

// Calls `visit(frame, code, key)`, innermost first, while it returns true.
template <typename Visit>
void WalkPythonFrames(Visit&& visit) {
  const auto position =
      PyFrame_GetLasti != nullptr ? PyFrame_GetLasti : PyFrame_GetLineNumber;
  void* frame = PyThreadState_GetFrame(PyGILState_GetThisThreadState());
  for (int depth = 0; frame != nullptr; ++depth) {
    void* code = PyFrame_GetCode(frame);
    const bool goes_on =
        depth < kMaxFrames &&
        visit(frame, code, Mix(Mix(0, AddressOf(code)), position(frame)));
    void* caller = goes_on ? PyFrame_GetBack(frame) : nullptr;
    Py_DecRef(code);
    Py_DecRef(frame);
    frame = caller;
  }
}

// Keeps `code` alive, so that its address goes on standing for it alone.
void Pin(void* code) {
  static auto& pinned = *new absl::flat_hash_set<void*>;
  const Lock lock(TableMutex());
  if (pinned.insert(code).second) Py_IncRef(code);
}

// 0 for a stack with no frames. `thread` is the caller's PyThreadState.
uint64_t PythonStackKey(void* thread, bool in_backward) {
  std::vector<OuterFrames>& entered = ThreadsModuleCalls().entered;
  // Each part runs from a module call up to the next one outwards.
  absl::InlinedVector<OuterFrames, 8> parts(1);
  uint64_t key = 0;
  int depth = 0;
  const auto visit = [&](void* frame, uintptr_t code, uint64_t position) {
    if (++depth > kMaxFrames || (in_backward && code == engine_entry))
      return false;
    if (code == module_call_code) {
      if (parts.size() <= entered.size() &&
          entered[entered.size() - parts.size()].module_call == frame) {
        key = entered[entered.size() - parts.size()].key;
        return false;
      }
      parts.push_back({frame});
    }
    parts.back().key = Mix(parts.back().key, Mix(Mix(0, code), position));
    return true;
  };
  if (const InterpreterFrames* frames = InterpreterFrames::OfThisPython()) {
    frames->Walk(thread, visit);
  } else {
    const PythonScope python;
    WalkPythonFrames([&](void* frame, void* code, uint64_t frame_key) {
      return visit(frame, AddressOf(code), frame_key);
    });
  }
  for (size_t part = parts.size() - 1; part > 0; --part) {
    key = Mix(parts[part].key, key);
    if (part <= entered.size())
      entered[entered.size() - part] = {parts[part].module_call, key};
  }
  return key == 0 ? parts[0].key : Mix(parts[0].key, key);
}

pb::Frame DescribePythonFrame(void* frame, void* code) {
  pb::Frame result;
  result.set_function(TextAttribute(code, "co_name"));
  result.set_file(TextAttribute(code, "co_filename"));
  result.set_line(PyFrame_GetLineNumber(frame));
  if (result.function() == "_engine_run_backward") {
    Pin(code);
    engine_entry = AddressOf(code);
  }
  return result;
}

uint32_t AddPythonStack(uint64_t stack_key, bool in_backward) {
  const PythonScope python;
  SiteTable& table = SiteTable::Get();
  std::vector<SiteTable::NewFrame> frames;
  std::vector<void*> codes;
  WalkPythonFrames([&](void* frame, void* code, uint64_t key) {
    SiteTable::NewFrame item{key};
    if (!table.HasFrame(key)) item.frame = DescribePythonFrame(frame, code);
    if (in_backward && AddressOf(code) == engine_entry) return false;
    frames.push_back(std::move(item));
    codes.push_back(code);
    return true;
  });
  if (frames.empty()) return 0;
  const SiteTable::AddedStack added = table.AddStack(stack_key, frames);
  if (added.kept_keys) {
    for (void* code : codes) Pin(code);
  }
  return added.id;
}

struct NativeFrame {
  bool in_library = true;
  bool enters_engine = false;
  pb::Frame frame;
};

NativeFrame Describe(void* address) {
  NativeFrame result;
  Dl_info info{};
  if (dladdr(address, &info) == 0 || info.dli_fname == nullptr) return result;
  result.enters_engine =
      info.dli_sname != nullptr &&
      absl::StartsWith(info.dli_sname, "_ZN5torch8autograd6Engine");
  for (absl::string_view library :
       {"/libtorch", "/libc10", "/libnanhound", "/libc.so", "/libstdc++"}) {
    if (absl::StrContains(info.dli_fname, library)) return result;
  }
  result.in_library = false;
  const torch::unwind::Frame found =
      torch::unwind::symbolize({address}, torch::unwind::Mode::fast).at(0);
  result.frame.set_file(ValidUtf8(found.filename));
  result.frame.set_function(ValidUtf8(found.funcname));
  // Without debug information, the "line" is an offset into the binary.
  if (found.filename != info.dli_fname) result.frame.set_line(found.lineno);
  return result;
}

uint32_t CaptureNativeStack(bool in_backward) {
  static auto& mutex = *new PlainMutex;
  static auto& known = *new absl::flat_hash_map<void*, NativeFrame>;
  const std::vector<void*> addresses = torch::unwind::unwind();
  const Lock lock(mutex);
  std::vector<void*> own;
  for (void* address : addresses) {
    auto found = known.find(address);
    if (found == known.end()) {
      found = known.emplace(address, Describe(address)).first;
    }
    if (in_backward && found->second.enters_engine) break;
    if (!found->second.in_library) own.push_back(address);
  }
  if (own.empty()) return 0;
  const uint64_t key = absl::HashOf(own);
  if (const uint32_t id = SiteTable::Get().FindStack(key)) return id;
  std::vector<SiteTable::NewFrame> frames;
  frames.reserve(own.size());
  for (void* address : own) {
    frames.push_back({absl::HashOf(address), known[address].frame});
  }
  return SiteTable::Get().AddStack(key, frames).id;
}

}  // namespace

void SetModuleCallCode(void* code) {
  Pin(code);
  module_call_code = AddressOf(code);
}

void EnterModuleCall() { ThreadsModuleCalls().entered.emplace_back(); }

void LeaveModuleCall() {
  std::vector<OuterFrames>& entered = ThreadsModuleCalls().entered;
  if (!entered.empty()) entered.pop_back();
}

void ForgetModuleCalls() { ++module_call_epoch; }

uint32_t CaptureStack(bool in_backward) {
  if (!ProcessRunsPython()) return CaptureNativeStack(in_backward);
  void* thread = PyGILState_GetThisThreadState();
  const uint64_t key = thread ? PythonStackKey(thread, in_backward) : 0;
  if (key == 0) return 0;
  const uint32_t id = SiteTable::Get().FindStack(key);
  return id != 0 ? id : AddPythonStack(key, in_backward);
}

}  // namespace nanhound
