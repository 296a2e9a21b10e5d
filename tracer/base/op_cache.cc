#include "tracer/base/op_cache.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <array>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "tracer/base/locks.h"

namespace nanhound {
namespace {

const OpTraits& LookUp(const c10::OperatorHandle& op) {
  static auto& known = *new absl::flat_hash_map<const void*, const OpTraits*>;
  const c10::FunctionSchema& schema = op.schema();
  const Lock lock(TableMutex());
  const OpTraits*& traits = known[&schema];
  // Once a library is unloaded, another op may get the address of its schema.
  if (traits == nullptr ||
      (!traits->info.is_aten() && traits->info.schema() != schema)) {
    traits = new OpTraits(op);
  }
  return *traits;
}

}  // namespace

const OpTraits& TraitsOf(const c10::OperatorHandle& op) {
  // For aten's ops, which are never unloaded. It takes no lock.
  thread_local std::array<std::pair<size_t, const OpTraits*>, 251> recent = {};
  const size_t address = std::hash<c10::OperatorHandle>()(op);
  auto& slot = recent[address % recent.size()];
  if (slot.first == address) return *slot.second;
  const OpTraits& traits = LookUp(op);
  if (traits.info.is_aten()) slot = {address, &traits};
  return traits;
}

const OpTraits& TraitsByName(const char* name) {
  return TraitsOf(c10::Dispatcher::singleton().findSchemaOrThrow(name, ""));
}

}  // namespace nanhound
