#ifndef NANHOUND_TRACER_RECORD_RECORDER_H_
#define NANHOUND_TRACER_RECORD_RECORDER_H_

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "tracer/base/coverage.h"
#include "tracer/record/scan_queue.h"
#include "tracer/record/undo_writer.h"
#include "tracer/tape/storage_table.h"
#include "tracer/tape/tape.h"

namespace nanhound {

// Fills in an Op from the tensors of a call. Guarded by the Tracer's lock. The
// pointees must outlive it.
class Recorder {
 public:
  Recorder(StorageTable* storages, UndoWriter* undo_writer, Coverage* coverage)
      : storages_(storages), undo_writer_(undo_writer), coverage_(coverage) {}

  // Before the op runs; it needs its context and its sequence number.
  void RecordArguments(Op& op, Arguments arguments);
  // Then, if it is really going to run.
  void PrepareWrites(Op& op, Arguments arguments, bool may_copy);
  // After it has run.
  void RecordOutputs(const Shared<Op>& op, Arguments arguments,
                     Arguments results);

  // Makes `tensor` an input of a check. It takes the place of `replaced`, if
  // that is defined.
  void RecordChecked(Op& check, const at::Tensor& tensor,
                     const at::Tensor& replaced);
  // The same for one that is taken to be as the tape last saw it.
  void RecordRead(Op& check, const at::Tensor& tensor);
  // The same for one that may have been written through its address.
  void RecordRewritten(Op& check, const at::Tensor& tensor);
  // The same for a gradient, which takes the role of its parameter.
  void RecordGradient(Op& check, const at::Tensor& gradient,
                      const at::Tensor& parameter);
  // No op shows the write. Returns the value that it replaces, if there is one.
  Shared<Value> RecordUnseenWrite(const OpContext& context,
                                  const at::Tensor& tensor);
  // Its contents, if their verdict is in. That lasts until the next op.
  const Value* VerdictOn(const at::Tensor& tensor);
  // Notes where memory that no op wrote came from.
  void RecordAllocation(const OpContext& context, const at::Tensor& tensor);
  void SetRole(const at::Tensor& tensor, Role role);

 private:
  void AddInput(Op& op, const at::Tensor& tensor, size_t slot, int position,
                bool reads);
  // Completes the op's last output. False if there is nothing to trace in it.
  bool FillOutput(const Shared<Op>& op, const at::Tensor& tensor,
                  ValueSource entry);

  StorageTable* const storages_;
  UndoWriter* const undo_writer_;
  Coverage* const coverage_;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_RECORD_RECORDER_H_
