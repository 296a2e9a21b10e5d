// The window has a budget, but a storage on the tape costs nothing while the
// program holds it too, and the program lets go of it unseen. The ledger finds
// out which bytes only the tracer keeps alive. Guarded by the Tracer's lock.
#ifndef NANHOUND_TRACER_TAPE_MEMORY_LEDGER_H_
#define NANHOUND_TRACER_TAPE_MEMORY_LEDGER_H_

#include <c10/core/Storage.h>

#include <cstdint>
#include <vector>

#include "tracer/base/pool.h"

namespace nanhound {

class HeldStorage;

// For one device. It must outlive every HeldStorage and Copy that it counts.
class MemoryLedger {
 public:
  // As of the last Recount(), less what has been freed since.
  int64_t extra_bytes() const { return extra_bytes_; }
  // Finds the storages that the program has let go of. Returns the size of the
  // largest of the others.
  int64_t Recount();

 private:
  friend class Copy;
  friend class HeldStorage;

  int64_t extra_bytes_ = 0;
  std::vector<HeldStorage*> shared_;  // Those that the program may still hold.
};

// One of the program's storages, which the tape keeps alive; or none.
class HeldStorage {
 public:
  HeldStorage(MemoryLedger* ledger, c10::Storage storage);
  HeldStorage(const HeldStorage&) = delete;
  HeldStorage& operator=(const HeldStorage&) = delete;
  ~HeldStorage() { Release(); }

  const c10::Storage& get() const { return storage_; }
  MemoryLedger* ledger() const { return ledger_; }
  c10::Storage Release();

 private:
  friend class MemoryLedger;

  MemoryLedger* const ledger_;
  c10::Storage storage_;
  int64_t counted_bytes_ = 0;
  size_t index_ = 0;  // In MemoryLedger::shared_, until it is counted.
};

// The tracer's own memory, for bytes that are about to be overwritten.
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

}  // namespace nanhound

#endif  // NANHOUND_TRACER_TAPE_MEMORY_LEDGER_H_
