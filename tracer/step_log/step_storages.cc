// How StepStorages numbers storages. step_inputs.cc has how it keeps inputs.
#include "tracer/step_log/step_storages.h"

#include <algorithm>
#include <utility>

namespace nanhound {

// A weak reference keeps malloc from using a dead storage's bytes again while
// they are in the cache, and that slows every allocation of a tensor.
void StepStorages::NoteUse(StorageId id) {
  LoggedStorage& earlier =
      storages_[std::exchange(recent_[uses_++ % recent_.size()], id)];
  // Whoever else refers to it may know it by its address.
  if (!earlier.owner.expired() || earlier.owner.weak_use_count() != 1 ||
      earlier.detached) {
    return;
  }
  ids_.erase(earlier.owner._unsafe_get_target());
  earlier.owner.reset();
}

StorageId StepStorages::Add(const c10::Storage& storage) {
  BudgetOn(storage.device());
  storages_.push_back(
      {.owner = storage.getWeakStorageImpl(),
       .address =
           storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get(),
       .bytes = static_cast<int64_t>(storage.nbytes()),
       .device = storage.device()});
  PrefetchAfter(&storages_.back());
  return storages_.size() - 1;
}

[[gnu::noinline]] StorageId StepStorages::Written(const at::Tensor& tensor) {
  const c10::Storage& storage = StorageOf(tensor);
  StorageId id = Find(storage);
  const bool is_new = id == kNone;
  if (is_new) id = AddFindable(storage);
  LoggedStorage& logged = storages_[id];
  logged.overwritten |= is_new;
  // An `out=` argument may have grown.
  logged.bytes = std::max<int64_t>(logged.bytes, storage.nbytes());
  if ((is_new || (logged.unwritten && IsBorrowed(storage))) &&
      !CoversStorage(tensor)) {
    Keep(id, storage);
    logged.input->only_a_target = true;
  }
  logged.unwritten = false;
  StepInput* input = logged.input.get();
  if (input == nullptr || input->read) return id;
  if (input->borrowed) input->borrowed->AcceptChange(storage);
  // As DDP's buckets are, it may be filled piece by piece.
  if (const std::optional<Region> region = TracedRegionOf(tensor)) {
    input->written_hull = input->written_bytes == 0
                              ? region->extent
                              : input->written_hull.Hull(region->extent);
    input->written_bytes += region->bytes();
  }
  if (std::min(input->written_bytes, input->written_hull.bytes()) >=
      logged.bytes) {
    logged.input.reset();
  }
  return id;
}

StorageId StepStorages::Made(const at::Tensor& tensor) {
  const c10::Storage& storage = StorageOf(tensor);
  const auto [entry, added] =
      ids_.try_emplace(storage.unsafeGetStorageImpl(), storages_.size());
  if (!added) return entry->second;
  const StorageId id = Add(storage);
  NoteUse(id);
  return id;
}

void StepStorages::Allocated(const at::Tensor& tensor, uint32_t allocation,
                             bool has_data) {
  const c10::Storage& storage = StorageOf(tensor);
  if (Find(storage) != kNone) return;
  const StorageId id = Made(tensor);
  storages_[id].allocation = allocation;
  storages_[id].unwritten = true;
  if (has_data && !IsBorrowed(storage)) Keep(id, storage);
}

void StepStorages::Detach(const c10::Storage& storage) {
  const auto found = ids_.find(storage.unsafeGetStorageImpl());
  if (found == ids_.end()) return;
  LoggedStorage& logged = storages_[found->second];
  ids_.erase(found);
  logged.detached = true;
  if (!logged.input || !(logged.input->held || logged.input->borrowed)) return;
  CopyWhole(logged, storage);
  SubmitCopies();
}

void StepStorages::Forget(const c10::Storage& storage) {
  const StorageId id = Find(storage);
  if (id != kNone && storages_[id].input && storages_[id].input->held)
    Lose(storages_[id]);
  Detach(storage);
}

void StepStorages::Clear() {
  if (storages_.empty()) return;
  std::vector<Statistic> statistics;
  for (const StorageId id : inputs_) {
    LoggedStorage& logged = storages_[id];
    if (!logged.input) continue;
    if (logged.input->is_statistic && logged.input->copy)
      statistics.push_back({logged.owner, std::move(logged.input->copy)});
    *logged.input = {};
    spare_inputs_.push_back(std::move(logged.input));
  }
  if (!statistics.empty()) statistics_ = std::move(statistics);
  storages_.clear();
  recent_ = {};
  // Unlike clear(), this keeps the table's memory.
  ids_.erase(ids_.begin(), ids_.end());
  inputs_.clear();
  copied_bytes_ = {};
  held_since_shrink_ = 0;
}

}  // namespace nanhound
