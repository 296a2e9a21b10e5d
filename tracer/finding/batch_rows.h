// An index into some intermediate tensor does not tell the user which sample to
// look at. This follows the origin's bad elements back through the ops that fed
// it, to the rows of the batch and from there to the dataset's indices.
// Guarded by the Tracer's lock.
#ifndef NANHOUND_TRACER_FINDING_BATCH_ROWS_H_
#define NANHOUND_TRACER_FINDING_BATCH_ROWS_H_

#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "absl/types/span.h"
#include "proto/trace.pb.h"
#include "tracer/tape/operand_box.h"
#include "tracer/tape/tape.h"

namespace nanhound {

// A tensor that a DataLoader gave the program.
struct BatchPart {
  c10::weak_intrusive_ptr<c10::StorageImpl> owner;
  uint64_t storage = 0;  // As in Operand.
  Extent extent;
  // If each index of its first dimension is a sample, their distance. If it is
  // 0, the whole tensor belongs to the sample at `row`.
  int64_t row_bytes = 0;
  int64_t row = 0;
  std::shared_ptr<const std::vector<int64_t>> indices;  // Of the whole batch.
};

// Remembers the parts of the latest batches. It holds no tensor.
class Batches {
 public:
  void Add(BatchPart part);
  // A rerun has made `storage`, with the contents of `owner` from `begin` on.
  void AddTwin(const c10::StorageImpl* owner, int64_t begin, uint64_t storage);
  // The latest that overlaps; null if there is none. Valid until Add().
  const BatchPart* Find(uint64_t storage, const Extent& extent) const;
  // Of the latest batch with a part in that storage; null if there is none.
  std::shared_ptr<const std::vector<int64_t>> IndicesOf(
      const c10::StorageImpl* owner) const;

  // Sets the finding's `rows` and `samples` for these boxes of an operand of
  // `op`. It sets none if every row is bad, or the way back is lost.
  void Locate(const Shared<Op>& op, const Operand& operand,
              absl::Span<const Box> boxes, pb::Finding* finding) const;

 private:
  std::deque<BatchPart> parts_;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_FINDING_BATCH_ROWS_H_
