#include "tracer/tape/storage_version.h"

#include <utility>

namespace nanhound {

StorageVersion::~StorageVersion() {
  if (held_.get().unique()) state_->Forget();
  // Recursion would overflow the stack on a long run of partial writes.
  Shared<StorageVersion> next = std::move(next_);
  while (next && next.use_count() == 1) next = std::move(next->next_);
}

void StorageVersion::PrefetchHoldings() const {
  Prefetch(undo_);
  if (!held_.get()) return;
  Prefetch(held_.get().unsafeGetStorageImpl(), sizeof(c10::StorageImpl));
  Prefetch(state_, sizeof(StorageState));
}

Shared<StorageVersion> StorageVersion::Supersede(Undo undo, bool whole) {
  undo_ = MakeShared<Undo>(std::move(undo));
  auto next =
      borrowed_ ? MakeShared<StorageVersion>(ledger(), std::move(borrowed_))
                : MakeShared<StorageVersion>(ledger(), state_, held_.Release());
  if (!whole) {
    next_ = next;
    next->depth_ = depth_ + 1;
  }
  return next;
}

}  // namespace nanhound
