// Memory of NumPy's, of a mapped file or of another process can change with no
// op, and holding it would keep a file or a descriptor open. Copying a model's
// weights at each use would cost too much. So the tape only refers to them, and
// looks whether they are still as they were when it needs them.
#ifndef NANHOUND_TRACER_TAPE_BORROWED_MEMORY_H_
#define NANHOUND_TRACER_TAPE_BORROWED_MEMORY_H_

#include <c10/core/Storage.h>

#include <cstdint>

#include "tracer/ops/op_info.h"

namespace nanhound {

// It keeps no memory alive. Not thread-safe.
class BorrowedMemory {
 public:
  // Whether the storage is on the host, and its memory lives as long as it.
  static bool CanReferTo(const c10::Storage& storage);

  // How much of such memory is worth a copy at each read. `op` reads it as its
  // argument `slot`, and is null for any other use.
  static int64_t MostToCopy(const c10::Storage& storage, bool is_weight,
                            const OpInfo* op, size_t slot);

  explicit BorrowedMemory(const c10::Storage& storage);

  // Empty if the program has freed, unmapped or refilled it. Only a sample of
  // its bytes is compared, so a change to a few of them can pass.
  c10::Storage IfUnchanged() const;
  // An op has written it, and the tape knows how.
  void AcceptChange(const c10::Storage& storage);

 private:
  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  uint64_t fingerprint_;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_TAPE_BORROWED_MEMORY_H_
