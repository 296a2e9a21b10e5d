// Gets an operand back as its op saw it, by undoing later writes or by running
// ops again. All of it is guarded by the Tracer's lock, and none of it throws.
#ifndef NANHOUND_TRACER_TAPE_RESTORE_H_
#define NANHOUND_TRACER_TAPE_RESTORE_H_

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "tracer/tape/tape.h"

namespace nanhound {

// For work on the current stream. It may share memory with the program's
// tensors, so it must not be written or kept. Between its elements lies junk.
absl::StatusOr<at::Tensor> Restore(const Operand& operand);

// The program's own storage, if the tape holds it and the operand still lies in
// it unchanged. Else null.
const c10::Storage* StorageIfIntact(const Operand& operand);

// The elements of a float operand, in any order, for a scan on its stream.
struct Scannable {
  ScanItem item;
  at::Tensor owner;  // Undefined if the tape keeps the memory alive.
};
absl::StatusOr<Scannable> RestoreForScan(const Operand& operand);

// The op's arguments with `tensor(input)` for each tensor. Parallel lists are
// cut down to `positions`, unless that is empty. It throws what `tensor` does.
Stack RebuildArguments(const Op& op, const std::vector<int>& positions,
                       absl::FunctionRef<c10::IValue(const Operand&)> tensor);

// Runs the op again, on copies of what it writes, and returns one output. With
// `dtype`, every float is cast to that first.
absl::StatusOr<at::Tensor> Rerun(const Op& op, size_t output,
                                 std::optional<c10::ScalarType> dtype);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_TAPE_RESTORE_H_
