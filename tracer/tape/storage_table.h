// Views and in-place ops make many tensors of one storage, so the tape follows
// regions of storages. This table says which write each read sees.
#ifndef NANHOUND_TRACER_TAPE_STORAGE_TABLE_H_
#define NANHOUND_TRACER_TAPE_STORAGE_TABLE_H_

#include <c10/core/Storage.h>

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/container/node_hash_map.h"
#include "absl/functional/function_ref.h"
#include "tracer/tape/tape.h"

namespace nanhound {

class StorageTable;

// Which values a storage holds now.
class StorageState {
 public:
  using Values = absl::InlinedVector<Shared<Value>, 1>;

  StorageState(StorageTable* table, const c10::Storage& storage, uint64_t id)
      : table_(table), owner_(storage.getWeakStorageImpl()), id_(id) {}

  // Destroys this state, whose storage is about to be freed. The table finds
  // other dead ones in due course.
  void Forget();

  uint64_t id() const { return id_; }
  const Values& writes() const { return writes_; }

  // The value that a read of `region` sees; null if it needs a new one.
  Shared<Value> Find(const Region& region) const;
  // Fills in the sources of such a new value. If the storage is `trusted` to
  // change only through ops, later reads find it.
  void AddRead(const Shared<Value>& value, bool trusted);
  void AddWrite(Shared<Value> value);
  // Whether an op on the tape refers to a value in `region`.
  bool IsOnTape(const Region& region) const;

  void SetRole(const Extent& extent, Role role);
  Role RoleOf(const Extent& extent) const;
  void ClearRoles() { roles_.clear(); }

  Weak<StorageVersion> version;  // The newest, while the tape holds it.
  // Its memory, or its stream, may be given up while its tensors live.
  bool must_not_hold = false;

 private:
  friend class StorageTable;

  void ThinOutWrites();
  void ForgetValues();

  StorageTable* table_;
  // Also stops the storage's address from being used for another.
  c10::weak_intrusive_ptr<c10::StorageImpl> owner_;
  uint64_t id_;
  Values writes_;  // Oldest first. Later ones may hide parts of earlier ones.
  Values reads_;
  uint32_t thin_out_at_ = 0;
  absl::InlinedVector<std::pair<Extent, Role>, 1> roles_;
};

// The state of every storage that an op has touched. It keeps no tensor data
// alive. Guarded by the Tracer's lock.
class StorageTable {
 public:
  // Valid as long as the storage lives.
  StorageState& Of(const c10::Storage& storage);

  // Visits the values of the storages that the program still holds.
  void ForEachLiveValue(absl::FunctionRef<void(const Value&)> visit);

  // `to` has the same contents as `from`, and takes its place on the tape.
  void HandOver(const c10::Storage& from, const c10::Storage& to);
  // Ops are about to run unseen. Only the roles stay, and the chains, which a
  // storage is taken to carry on if a later scan still finds it non-finite.
  void ForgetValues();

 private:
  friend class StorageState;

  void ForgetDead();

  using Key = const c10::StorageImpl*;
  absl::node_hash_map<Key, StorageState, absl::Hash<Key>, std::equal_to<>,
                      PoolAllocator<std::pair<const Key, StorageState>>>
      states_;
  size_t forget_at_ = 0;
  uint64_t last_id_ = 0;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_TAPE_STORAGE_TABLE_H_
