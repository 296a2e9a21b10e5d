// A verdict comes long after its op, by when in-place ops may have changed what
// the op read and wrote. So each operand points at a version of its storage,
// and a write leaves behind the means to undo it. restore.h reads them back.
// Guarded by the Tracer's lock.
#ifndef NANHOUND_TRACER_TAPE_STORAGE_VERSION_H_
#define NANHOUND_TRACER_TAPE_STORAGE_VERSION_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>

#include "tracer/tape/borrowed_memory.h"
#include "tracer/tape/memory_ledger.h"
#include "tracer/tape/selection.h"
#include "tracer/tape/storage_table.h"
#include "tracer/tape/tape.h"

namespace nanhound {

// How to get back the elements that a write replaced: from a copy, or else by
// running again the op that made them. With neither, they are lost.
struct Undo {
  // Whether it alone can give back all of `wanted`.
  bool Covers(const Region& wanted) const {
    return region.Covers(wanted) && !(selection && selection->is_indexed());
  }

  Region region;  // Dense, unless there is a selection.
  // If only these elements of the region are replaced. `gathered` has them.
  std::shared_ptr<const Selection> selection;
  at::Tensor gathered;
  Shared<Copy> copy;
  int64_t copy_offset = 0;  // Equal to region.extent.begin modulo 16.
  Stream stream = nullptr;  // That fills the copy.
  Weak<Op> recipe;
  size_t recipe_output = 0;
};

// The state of a storage between two writes. The newest version has the
// storage; each older one has an Undo and the next version. The ledger must
// outlive it.
class StorageVersion {
 public:
  // Holds the storage. If it is the last holder, `state` is forgotten with it.
  StorageVersion(MemoryLedger* ledger, StorageState* state,
                 c10::Storage storage)
      : state_(state), held_(ledger, std::move(storage)) {}
  // Only refers to it.
  StorageVersion(MemoryLedger* ledger, std::unique_ptr<BorrowedMemory> memory)
      : held_(ledger, {}), borrowed_(std::move(memory)) {}
  // Does neither: only `undo.region` can be read.
  StorageVersion(MemoryLedger* ledger, Undo undo)
      : held_(ledger, {}), undo_(MakeShared<Undo>(std::move(undo))) {}
  ~StorageVersion();

  // Null for the newest.
  Undo* undo() const { return undo_.get(); }
  // Null if the undo replaces the whole storage.
  StorageVersion* next() const { return next_.get(); }
  // For the newest. Empty if borrowed memory is no longer what it was.
  c10::Storage Storage() const {
    return borrowed_ ? borrowed_->IfUnchanged() : held_.get();
  }
  const c10::Storage& held() const { return held_.get(); }
  BorrowedMemory* borrowed() const { return borrowed_.get(); }
  MemoryLedger* ledger() const { return held_.ledger(); }
  // How many versions in a row may be kept alive by an older one.
  uint32_t depth() const { return depth_; }

  // Ends this version, which must be the newest, and returns the next. With
  // `whole`, the undo covers the storage, and the next is not kept alive.
  Shared<StorageVersion> Supersede(Undo undo, bool whole);
  // What destroying it will touch.
  void PrefetchHoldings() const;

 private:
  StorageState* state_ = nullptr;  // Valid while it holds the storage.
  HeldStorage held_;
  std::unique_ptr<BorrowedMemory> borrowed_;
  Shared<Undo> undo_;
  Shared<StorageVersion> next_;
  uint32_t depth_ = 0;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_TAPE_STORAGE_VERSION_H_
