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

#include "absl/container/flat_hash_map.h"
#include "absl/types/span.h"
#include "proto/trace.pb.h"
#include "tracer/tape/operand_box.h"
#include "tracer/tape/tape.h"

namespace nanhound {

// Of a batch.
struct Samples {
  // Sets the finding's `rows`, and says which samples those are.
  void Name(absl::Span<const int64_t> rows, pb::Finding* finding) const;

  std::vector<int64_t> indices;  // In the dataset.
  // Else the program's own collate_fn made the rows, and may have sorted them.
  bool in_order = true;
};

// Equal pointers mean the same batch.
using SharedSamples = std::shared_ptr<const Samples>;

// What a tensor holds of a batch.
struct BatchView {
  SharedSamples samples;  // Null if it belongs to none.
  // Its first dimension goes through all of the samples. That of a chunk or a
  // transpose does not.
  bool has_samples_first = false;
};

// A tensor that a DataLoader gave the program.
struct BatchPart {
  c10::weak_intrusive_ptr<c10::StorageImpl> owner;
  uint64_t storage = 0;  // As in Operand.
  Extent extent;
  // If each index of its first dimension is a sample, their distance. If it is
  // 0, the whole tensor belongs to the sample at `row`.
  int64_t row_bytes = 0;
  int64_t row = 0;
  SharedSamples samples;  // Of the whole batch.
};

// Remembers the parts of the latest batches. It holds no tensor.
class Batches {
 public:
  void Add(BatchPart part);
  // A rerun has made `storage`, with the contents of `owner` from `begin` on.
  void AddTwin(const c10::StorageImpl* owner, int64_t begin, uint64_t storage);
  // The latest that overlaps; null if there is none. Valid until Add().
  const BatchPart* Find(uint64_t storage, const Extent& extent) const;
  // For an op that works element by element, as those that normalise a batch
  // do. Only ViewOf() takes its result for a part: Locate() has the op to go
  // back through.
  void AddResult(Arguments arguments, const at::Tensor& result);
  // Of the latest batch with a part in the tensor's storage.
  BatchView ViewOf(const at::Tensor& tensor) const;

  // Sets the finding's `rows` and `samples` for these boxes of an operand of
  // `op`. It sets none if every row is bad, or the way back is lost.
  void Locate(const Shared<Op>& op, const Operand& operand,
              absl::Span<const Box> boxes, pb::Finding* finding) const;

 private:
  struct Owner {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // Keeps its key unique.
    SharedSamples samples;
    int64_t bytes = 0;  // 0 unless it has all of the samples, in order.
  };

  void AddOwner(Owner owner);

  std::deque<BatchPart> parts_;
  absl::flat_hash_map<const c10::StorageImpl*, Owner> owners_;
  size_t live_owners_ = 0;  // When the dead ones were last dropped.
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_FINDING_BATCH_ROWS_H_
