#include "tracer/site/stack_capture.h"

#include <dlfcn.h>
#include <torch/csrc/profiler/unwind/unwind.h>

#include <array>
#include <atomic>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "absl/hash/hash.h"
#include "absl/strings/match.h"
#include "proto/base/text.h"
#include "tracer/base/cpython.h"
#include "tracer/base/locks.h"
#include "tracer/base/quick_hash.h"
#include "tracer/site/interpreter_frames.h"
#include "tracer/site/site_table.h"

namespace nanhound {
namespace {

constexpr int kMaxFrames = 256;

// The code of torch.autograd's way into the engine, once a stack has shown it.
std::atomic<uintptr_t> engine_entry = 0;

std::atomic<uintptr_t> module_call_code = 0;
std::atomic<uint64_t> module_call_epoch = 0;

// A stack is nearly always followed by the same one as last time. So by its id,
// this has the id of that one, below the upper bits of its key.
constexpr uint64_t kIdBits = (1 << 20) - 1;
std::array<std::atomic<uint64_t>, 1 << 14> successors;

void Refresh(StackMemory& memory) {
  const uint64_t epoch = module_call_epoch.load(std::memory_order_relaxed);
  if (memory.epoch != epoch) [[unlikely]]
    memory = {.epoch = epoch};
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
        visit(frame, code, Mix(0, AddressOf(code), position(frame)));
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

// For a version of Python whose frames cannot be read where they lie.
[[gnu::noinline]] void WalkWithGil(
    absl::FunctionRef<bool(void*, uintptr_t, uint64_t)> visit) {
  const PythonScope python;
  WalkPythonFrames([&](void* frame, void* code, uint64_t frame_key) {
    return visit(frame, AddressOf(code), frame_key);
  });
}

// 0 for a stack with no frames. `thread` is the caller's PyThreadState.
uint64_t PythonStackKey(StackMemory& memory, void* thread, bool in_backward) {
  Refresh(memory);
  const uintptr_t last_code = in_backward ? engine_entry.load() : 0;
  const uintptr_t call_code = module_call_code;
  // Each part runs from a module call up to the next one outwards.
  std::array<StackMemory::OuterFrames, StackMemory::kDeepest> parts;
  parts[0] = {};
  uint32_t last = 0;
  const auto saved = [&](uint32_t part) {
    const uint32_t index = memory.depth - part;
    return index < memory.entered.size() ? &memory.entered[index] : nullptr;
  };
  uint64_t key = 0;
  int depth = 0;
  const auto visit = [&](void* frame, uintptr_t code, uint64_t position) {
    if (++depth > kMaxFrames || code == last_code) return false;
    if (code == call_code && last + 1 < parts.size()) {
      if (const auto* outer = saved(last + 1);
          outer != nullptr && outer->module_call == frame) {
        key = outer->key;
        return false;
      }
      parts[++last] = {frame, 0};
    }
    parts[last].key = Mix(parts[last].key, code, position);
    return true;
  };
  static const InterpreterFrames* const frames =
      InterpreterFrames::OfThisPython();
  frames != nullptr ? frames->Walk(thread, visit) : WalkWithGil(visit);
  for (; last > 0; --last) {
    key = Mix(parts[last].key, 0, key);
    if (auto* outer = saved(last)) *outer = {parts[last].module_call, key};
  }
  return key == 0 ? parts[0].key : Mix(parts[0].key, 0, key);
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

[[gnu::noinline]] uint32_t AddPythonStack(uint64_t stack_key,
                                          bool in_backward) {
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

[[gnu::noinline]] uint32_t CaptureNativeStack(bool in_backward) {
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

void EnterModuleCall(StackMemory& memory) {
  Refresh(memory);
  if (memory.depth < memory.entered.size()) memory.entered[memory.depth] = {};
  ++memory.depth;
}

void LeaveModuleCall(StackMemory& memory) {
  Refresh(memory);
  if (memory.depth > 0) --memory.depth;
}

void ForgetModuleCalls() { ++module_call_epoch; }

uint32_t CaptureStack(StackMemory& memory, bool in_backward) {
  if (!ProcessRunsPython()) return CaptureNativeStack(in_backward);
  void* thread = PyGILState_GetThisThreadState();
  const uint64_t key = thread ? PythonStackKey(memory, thread, in_backward) : 0;
  if (key == 0) return 0;
  if (key == memory.last_key) return memory.last_id;
  std::atomic<uint64_t>& next = successors[memory.last_id % successors.size()];
  const uint64_t guess = next.load(std::memory_order_relaxed);
  uint32_t id = guess & kIdBits;
  if ((guess ^ key) > kIdBits) [[unlikely]] {
    id = SiteTable::Get().FindStack(key);
    // The table may not keep the key, which then may come to stand for another.
    if (id == 0) return AddPythonStack(key, in_backward);
    if (id <= kIdBits)
      next.store((key & ~kIdBits) | id, std::memory_order_relaxed);
  }
  memory.last_key = key;
  return memory.last_id = id;
}

}  // namespace nanhound
