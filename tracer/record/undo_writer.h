#ifndef NANHOUND_TRACER_RECORD_UNDO_WRITER_H_
#define NANHOUND_TRACER_RECORD_UNDO_WRITER_H_

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "tracer/base/coverage.h"
#include "tracer/record/scan_queue.h"
#include "tracer/record/window.h"
#include "tracer/tape/storage_table.h"
#include "tracer/tape/storage_version.h"
#include "tracer/tape/tape.h"

namespace nanhound {

// Keeps an op's tensors as the op saw them: by holding the storage, and by
// saving what an in-place op is about to overwrite. Guarded by the Tracer's
// lock. The pointees must outlive it.
class UndoWriter {
 public:
  // Memory that an op is about to write.
  struct Target {
    StorageState* state = nullptr;
    const c10::Storage* storage = nullptr;
    const Operand* argument = nullptr;  // It has a value if the op reads it.
    Region region;
  };

  UndoWriter(Ledgers* ledgers, ScanQueue* scans, Window* window,
             Coverage* coverage)
      : ledgers_(ledgers),
        scans_(scans),
        window_(window),
        coverage_(coverage) {}

  // Sets the version of an operand of `op` that has its value. Borrowed memory
  // can change or vanish with no op, so it is copied at once; or, if that would
  // cost too much, scanned at once and only referred to.
  void Hold(const Op& op, StorageState& state, const c10::Storage& storage,
            Operand& operand, bool is_input);
  // After an op with `written_rows`, for that output. It scans only those rows
  // if the others were last seen to be clean.
  void ScanWrittenRows(Op& op, const c10::Storage& storage, Operand& output);

  // Call it before `op` runs. Unless `may_copy`, it allocates nothing.
  void BeforeWrites(Op& op, std::vector<Target> targets, bool may_copy);

  // Saves what the tape needs of a storage and stops holding it, since its
  // memory is about to change, or has changed hands, with no op.
  void LetGo(StorageState& state, const c10::Storage& storage);

 private:
  struct Plan {
    const Target* target;
    Shared<StorageVersion> version;
    Undo undo;
    bool wants_copy = false;
  };

  void HoldBorrowed(const Op& op, const Target& target, Operand& operand,
                    bool is_input);
  // A list op may write thousands of views of one flat buffer. They share an
  // undo, or reading each back would walk through the undos of all the others.
  static std::vector<Target> JoinNeighbours(const std::vector<Target>& targets);
  static Undo UndoFor(const Op& op, const Target& target,
                      const StorageVersion& version);
  void Gather(Plan& plan);
  bool UseRecipe(Op& op, Plan& plan);
  void MakeCopies(std::vector<Plan>& plans);
  void ScanBeforeItIsGone(const Plan& plan);

  Ledgers* const ledgers_;
  ScanQueue* const scans_;
  Window* const window_;
  Coverage* const coverage_;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_RECORD_UNDO_WRITER_H_
