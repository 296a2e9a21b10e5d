#include "tracer/base/op_cache.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <array>
#include <mutex>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "tracer/base/locks.h"

namespace nanhound {
namespace {

const OpTraits& LookUp(const c10::OperatorHandle& op) {
  static auto& kinds = *new absl::flat_hash_map<const void*, const OpTraits*>;
  const c10::FunctionSchema& schema = op.schema();
  const std::lock_guard lock(TableMutex());
  const OpTraits*& kind = kinds[&schema];
  // A library that is unloaded gives its addresses to the next one.
  if (kind == nullptr ||
      (!kind->info.is_aten() && kind->info.schema() != schema)) {
    kind = new OpTraits(op);
  }
  return *kind;
}

}  // namespace

const OpTraits& TraitsOf(const c10::OperatorHandle& op) {
  // For aten's ops, which are never unloaded. It takes no lock.
  thread_local std::array<std::pair<size_t, const OpTraits*>, 251> recent = {};
  const size_t address = std::hash<c10::OperatorHandle>()(op);
  auto& slot = recent[address % recent.size()];
  if (slot.first == address) return *slot.second;
  const OpTraits& kind = LookUp(op);
  if (kind.info.is_aten()) slot = {address, &kind};
  return kind;
}

}  // namespace nanhound
