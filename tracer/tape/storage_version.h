// Keeps what ops read and wrote, as it was then. Guarded by the Tracer's lock.
#ifndef NANHOUND_TRACER_TAPE_STORAGE_VERSION_H_
#define NANHOUND_TRACER_TAPE_STORAGE_VERSION_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "tracer/tape/storage_table.h"
#include "tracer/tape/tape.h"

namespace nanhound {

// Counts the memory of one device that only the tracer keeps alive. It must
// outlive every StorageVersion and Copy that it counts.
class MemoryLedger {
 public:
  // As of the last Recount(), less what has been freed since.
  int64_t extra_bytes() const { return extra_bytes_; }
  // Finds the storages that the program has let go of. Returns the size of the
  // largest of the others.
  int64_t Recount();

 private:
  friend class Copy;
  friend class StorageVersion;

  int64_t extra_bytes_ = 0;
  std::vector<StorageVersion*>
      shared_;  // Those that the program may still hold.
};

// How many references to `storage` are tensors' or the tracer's.
size_t HolderCount(const c10::StorageImpl& storage);

// Memory for bytes that are about to be overwritten.
class Copy {
 public:
  // Null if the device has no memory for it. It is not filled.
  static Shared<Copy> Allocate(MemoryLedger* ledger, c10::Device device,
                               int64_t bytes);

  Copy(MemoryLedger* ledger, c10::Storage storage);
  Copy(const Copy&) = delete;
  Copy& operator=(const Copy&) = delete;
  ~Copy();

  const c10::Storage& storage() const { return storage_; }

 private:
  MemoryLedger* ledger_;
  c10::Storage storage_;
};

// How to get back the bytes that a write replaced: from a copy, or else by
// running again the op that made them. With neither, they are lost.
struct Undo {
  Extent extent;
  Shared<Copy> copy;
  int64_t copy_offset = 0;  // Equal to extent.begin modulo 16.
  Stream stream = nullptr;  // That fills the copy.
  Weak<Op> recipe;
  size_t recipe_output = 0;
};

// The state of a storage between two writes. The newest version holds the
// storage; each older one holds an Undo and the next version.
class StorageVersion {
 public:
  // If it is the storage's last holder, `state` is forgotten with it.
  StorageVersion(MemoryLedger* ledger, StorageState* state,
                 c10::Storage storage);
  // Of memory that cannot be held: only `undo.extent` can be read.
  StorageVersion(MemoryLedger* ledger, Undo undo);
  StorageVersion(const StorageVersion&) = delete;
  StorageVersion& operator=(const StorageVersion&) = delete;
  ~StorageVersion();

  // Ends this version, which must be the newest, and returns the next.
  Shared<StorageVersion> Supersede(Undo undo);
  // What destroying it will touch.
  void PrefetchHoldings() const;

 private:
  friend class MemoryLedger;
  friend class Restorer;
  friend const void* AddressIfIntact(const Operand& operand);

  c10::Storage Release();

  MemoryLedger* ledger_;
  StorageState* state_ = nullptr;  // Valid while it holds the storage.
  c10::Storage storage_;
  int64_t counted_bytes_ = 0;
  size_t ledger_index_ = 0;  // In MemoryLedger::shared_, until it is counted.
  Undo undo_;
  Shared<StorageVersion> next_;
};

// The operand as its op saw it, for work on `stream` to read. It may share
// memory with the program's tensors, so it must not be written or kept.
absl::StatusOr<at::Tensor> Restore(const Operand& operand, Stream stream);
// The address of the operand's first element, if its bytes lie as they were in
// the storage or in a copy made on its stream. Else null: see Restore().
const void* AddressIfIntact(const Operand& operand);
// For work on the current stream.
absl::StatusOr<at::Tensor> Restore(const Operand& operand);

// The op's arguments with `tensor(input)` for each tensor. Parallel lists are
// cut down to `positions`, unless that is empty.
Stack RebuildArguments(const Op& op, const std::vector<int>& positions,
                       absl::FunctionRef<c10::IValue(const Operand&)> tensor);

// Runs the op again, on copies of what it writes, and returns one output. With
// `dtype`, every float is cast to that first.
absl::StatusOr<at::Tensor> Rerun(const Op& op, size_t output,
                                 std::optional<c10::ScalarType> dtype);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_TAPE_STORAGE_VERSION_H_
