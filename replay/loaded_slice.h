// What all runs of one slice share: its ops as found in the dispatcher, the
// device, and the saved tensors.
#ifndef NANHOUND_REPLAY_LOADED_SLICE_H_
#define NANHOUND_REPLAY_LOADED_SLICE_H_

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "proto/io/trace_reader.h"
#include "proto/trace.pb.h"
#include "replay/shelf.h"
#include "replay/slice_check.h"
#include "tracer/ops/op_info.h"

namespace nanhound::replay {

// A checked slice, with its ops found and its device chosen. The slice and the
// trace must outlive it. Not thread-safe.
class LoadedSlice {
 public:
  // `device` is "cpu", "cuda" or "cuda:N"; if empty, the recorded type of
  // device where this machine has one. `asserted` says that an op with an error
  // killed its device, rather than raised.
  static absl::StatusOr<std::unique_ptr<LoadedSlice>> Create(
      const pb::Slice& slice, const TraceReader& trace,
      const std::string& device, bool asserted);

  const pb::Slice& slice() const { return slice_; }
  const OpInfo& info(int op) const { return *infos_[op]; }
  const Extent& extent(uint32_t storage) const {
    return layout_.storages[storage];
  }
  c10::Device device() const { return device_; }
  bool device_differs() const { return device_.is_cpu() == recorded_on_gpu_; }
  // Kernels on another device, or on a part of the batch, add up in another
  // order.
  bool rounding_may_differ() const {
    return device_differs() || slice_.batch_cut();
  }
  int64_t peak_bytes() const { return layout_.peak_bytes; }
  bool asserted() const { return asserted_; }

  // Where to put what was recorded on the host, or on a GPU.
  c10::Device DeviceFor(bool on_host) const;
  c10::Device DeviceOf(const pb::Tensor& tensor) const;

  // The elements of `tensor`'s blob, on its device. It is kept for later calls,
  // so it must not be written. Throws if memory runs out.
  absl::StatusOr<at::Tensor> Saved(const pb::Tensor& tensor);

  Shelf& shelf() { return *shelf_; }
  // Call it before anything is put on the shelf. For a whole step on a GPU,
  // Create() has done so with that GPU's free memory.
  void LimitMemory(std::function<int64_t()> spare_bytes) {
    shelf_.emplace(slice_.ops_size(), device_, std::move(spare_bytes));
  }
  // The first op after `op` that uses the storage, if one does.
  std::optional<int> NextUse(uint32_t storage, int op) const;

 private:
  LoadedSlice(const pb::Slice& slice, const TraceReader& trace)
      : slice_(slice), trace_(trace) {}

  absl::Status ChooseDevice(const std::string& name);
  absl::StatusOr<const OpInfo*> FindOp(const pb::Op& op);
  void FindUses();
  // Thread-safe.
  absl::StatusOr<at::Tensor> ReadBlob(const pb::Tensor& tensor) const;
  absl::Status ReadFrom(const pb::Tensor& first);

  const pb::Slice& slice_;
  const TraceReader& trace_;
  SliceLayout layout_;
  c10::Device device_ = at::kCPU;
  bool recorded_on_gpu_ = false;
  bool asserted_ = false;
  absl::flat_hash_map<std::string, std::unique_ptr<OpInfo>> known_ops_;
  std::vector<const OpInfo*> infos_;
  std::vector<std::vector<int>> uses_;  // By storage, in order.
  std::optional<Shelf> shelf_;
  struct Blob {
    const pb::Tensor* tensor = nullptr;
    int op = 0;  // The first that has it.
    Shelf::Handle bytes;
  };
  // By id, which is the order that a step loads them in.
  std::map<uint64_t, Blob> blobs_;
};

// Makes the process use the recorded settings that choose among kernels.
void ApplySettings(const pb::Environment& environment);

// Gives `device`'s default generator `state`, or a fixed one if that is empty.
// Throws if it is no state of that generator.
void ResetGenerator(c10::Device device, const std::string& state);

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_LOADED_SLICE_H_
