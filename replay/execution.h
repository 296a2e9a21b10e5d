// One run of a slice, in one precision. The caller drives it an op at a time,
// so that it can compare several runs as they go, or edit arguments, with no
// need to keep every result.
#ifndef NANHOUND_REPLAY_EXECUTION_H_
#define NANHOUND_REPLAY_EXECUTION_H_

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "replay/loaded_slice.h"
#include "replay/precision_plan.h"
#include "replay/results.h"
#include "tracer/ops/promoter.h"

namespace nanhound::replay {

// Call Prepare(), Run(), Prepare() and so on, until the last op or a failure.
// Tensors that it hands out are views of its storages, which later ops may
// write. It waits for the device only where an op does. Methods throw if memory
// runs out or the device fails. `loaded` must outlive it. Not thread-safe.
class Execution {
 public:
  Execution(LoadedSlice& loaded, PrecisionPlan plan);

  // Moves on to the next op: frees what is dead, and applies the op's loads.
  absl::Status Prepare();

  // What the prepared op will read for each of TensorArguments(); undefined
  // where it reads nothing.
  std::vector<at::Tensor> Inputs();

  // The prepared op's argument, by its index in pb::Op::arguments, for the
  // caller to read or replace. Null if this version of torch has no such
  // argument.
  c10::IValue* Argument(int index);

  // What the op raises is no error here: see failure().
  absl::Status Run();

  // The arguments of the op that just ran, as they are now.
  absl::StatusOr<Stack> LastArguments();

  // An output of the op that just ran, and the same with its fp32 shadow.
  at::Tensor Visible(int output);
  at::Tensor Widened(int output);
  // The same for a view of a part of one.
  at::Tensor Widen(const at::Tensor& view) { return promoter_.Widen(view); }

  // Any tensor of the slice as it is now, in fp32 if it has a shadow or is of
  // low precision. Write() sets it and its shadow.
  at::Tensor Read(const pb::Tensor& tensor);
  void Write(const pb::Tensor& tensor, const at::Tensor& wide);

  const std::optional<OpFailure>& failure() const { return failure_; }
  // Whether the op that just ran was to be promoted, but has no fp32 kernel.
  bool lacks_fp32_kernel() const { return lacks_fp32_kernel_; }

 private:
  const pb::Op& op() const { return loaded_.slice().ops(index_); }
  const OpInfo& info() const { return loaded_.info(index_); }

  c10::ScalarType RunDtype(c10::ScalarType recorded) const;
  at::Tensor View(const pb::Tensor& tensor);
  void Shelve(uint32_t storage);
  void Unshelve(uint32_t storage);
  int64_t BytesToRun() const;
  bool Adopt(const at::Tensor& result, const pb::Tensor& tensor);
  absl::Status Load(const pb::Tensor& tensor);
  absl::Status Decode();
  bool UsesSavedOutputs() const;
  absl::StatusOr<at::Tensor> SavedDropoutMask();
  void SeedGenerator();
  void Call(const at::Tensor& dropout_mask);
  void Bind(const at::Tensor& result, const pb::Output& output, bool promoted);

  LoadedSlice& loaded_;
  const PrecisionPlan plan_;
  // Recorded dtypes in `replaced_` become `what_if_`.
  std::vector<c10::ScalarType> replaced_;
  c10::ScalarType what_if_ = at::kFloat;
  Promoter promoter_;
  std::vector<c10::Storage> storages_;
  // By storage, in place of that. One with a shadow is there in fp32 alone.
  std::vector<Shelf::Handle> shelved_;

  int index_ = -1;
  Stack stack_;
  bool promotes_ = false;
  bool lacks_fp32_kernel_ = false;
  std::optional<OpFailure> failure_;
};

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_EXECUTION_H_
