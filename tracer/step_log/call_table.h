// A step makes nearly the same calls as the one before, and writing them out
// again would push the program's own data out of the cache. So each distinct
// call is described once, here, and a step log only refers to it. A description
// has all but the storages that the tensors lie in. Not thread-safe.
#ifndef NANHOUND_TRACER_STEP_LOG_CALL_TABLE_H_
#define NANHOUND_TRACER_STEP_LOG_CALL_TABLE_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/types/span.h"
#include "tracer/base/quick_hash.h"
#include "tracer/record/traced_call.h"
#include "tracer/step_log/step_storages.h"

namespace nanhound {

struct LoggedTensor {
  int64_t offset = 0;
  StorageId storage = kNone;  // If it has no elements, or they are not used.
  uint32_t dims = 0;          // See CallTable::SizesOf().
  c10::Device device = c10::kCPU;
  c10::ScalarType dtype = at::kFloat;
  uint8_t rank = 0;
  bool conjugate = false;
  bool negative = false;
  bool written = false;
};

struct LogEntry {
  enum class Type : uint8_t {
    kOp,
    kFailedOp,
    kCheck,  // Of its first tensor, which replaces the second if there is one.
    kRole,
  };

  OpContext context;
  Role role;
  Activity activity = Activity::kNone;
  Type type = Type::kOp;
  bool promoted = false;
  bool autocast_enabled = false;
  bool gives_sparse = false;  // Its result is only that tensor's values.
};

// A plain tensor of the call that is being logged. It is not held.
struct TensorUse {
  const c10::TensorImpl* tensor = nullptr;
  int64_t offset = 0;
  StorageId storage = kNone;
  bool written = false;
};

// A call's key is that of its entry, with its arguments and results mixed in.
// It leaves out `context.call`, which is new at each step.
inline uint64_t KeyOf(const LogEntry& entry) {
  const OpContext& context = entry.context;
  const auto both = [](uint64_t high, uint32_t low) {
    return high << 32 | low;
  };
  uint64_t key = 0;
  for (const OpSite& site : {context.own, context.forward}) {
    key = Mix(key, reinterpret_cast<uintptr_t>(site.op),
              both(site.stack, site.module));
  }
  key = Mix(key, context.step, both(context.node, context.compiled_op));
  const uint32_t flags =
      context.phase << 16 | static_cast<int>(entry.activity) << 12 |
      static_cast<int>(entry.type) << 8 | entry.gives_sparse << 5 |
      entry.role.gradient << 4 | entry.promoted << 3 |
      entry.autocast_enabled << 2 | context.autocast << 1 | context.in_graph;
  return Mix(key, flags, both(entry.role.type, entry.role.name));
}

[[gnu::always_inline]] inline uint64_t Mix(uint64_t key, const TensorUse& use) {
  const c10::TensorImpl& tensor = *use.tensor;
  const c10::IntArrayRef sizes = tensor.sizes();
  const c10::IntArrayRef strides = tensor.strides();
  const uint64_t form = sizes.size() << 32 |
                        static_cast<int>(tensor.dtype().toScalarType()) << 16 |
                        (tensor.device().index() + 1) << 8 |
                        tensor.is_conj() << 2 | tensor.is_neg() << 1 |
                        use.written;
  key = Mix(key, use.offset, form);
  for (size_t dim = 0; dim < sizes.size(); ++dim)
    key = Mix(key, strides[dim], sizes[dim]);
  return key;
}

// For an argument that is neither a real tensor nor a list. False, with the key
// as it was, if it is an object such as a generator, which the table leaves
// out.
bool MixScalar(const c10::IValue& value, uint64_t* key);

class CallTable {
 public:
  // Each of its parts ends where the next begins.
  struct Call {
    LogEntry entry;
    uint32_t values = 0;
    uint32_t arguments = 0;
    uint32_t results = 0;
    uint32_t end = 0;
  };

  CallTable();

  // Its number, or kNone.
  uint32_t Find(uint64_t key) const;
  // `tensors` has those of the arguments, and then `results` more.
  uint32_t Add(uint64_t key, const LogEntry& entry, Arguments arguments,
               absl::Span<const TensorUse> tensors, size_t results);
  // The same as `call`, which has no results, but with these.
  uint32_t AddWithResults(uint64_t key, uint32_t call,
                          absl::Span<const TensorUse> results);
  void Clear();

  size_t size() const { return calls_.size(); }
  const Call& operator[](uint32_t call) const { return calls_[call]; }
  // It has no storage.
  const LoggedTensor& tensor(uint32_t index) const { return tensors_[index]; }
  // A placeholder stands for each real tensor, and None for an object.
  const c10::IValue& value(uint32_t index) const { return values_[index]; }
  c10::IntArrayRef SizesOf(const LoggedTensor& tensor) const {
    return {dims_.data() + tensor.dims, tensor.rank};
  }
  c10::IntArrayRef StridesOf(const LoggedTensor& tensor) const {
    return {dims_.data() + tensor.dims + tensor.rank, tensor.rank};
  }

 private:
  uint32_t Finish(uint64_t key, Call call, absl::Span<const TensorUse> tensors);

  const at::Tensor placeholder_;
  absl::flat_hash_map<uint64_t, uint32_t> numbers_;
  std::vector<Call> calls_;
  std::vector<c10::IValue> values_;
  std::vector<LoggedTensor> tensors_;
  std::vector<int64_t> dims_;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_STEP_LOG_CALL_TABLE_H_
