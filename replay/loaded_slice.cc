#include "replay/loaded_slice.h"

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/strides.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <future>
#include <mutex>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/memory/memory.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "kernels/gpu.h"
#include "proto/base/status_macros.h"
#include "proto/base/text.h"
#include "proto/slice.h"
#include "replay/libraries.h"
#include "replay/op_call.h"
#include "tracer/ops/argument_codec.h"

namespace nanhound::replay {
namespace {

// Not at::getNumGPUs(): the table of functions behind it changed in a patch
// release, 2.9.1, and one build serves every patch release.
uint32_t GpuCount() {
  return c10::impl::getDeviceGuardImpl(at::kCUDA)->deviceCount();
}

// Runs go side by side, and fp32 shadows are twice the size of their tensors.
constexpr int64_t kCopiesInMemory = 4;

constexpr int64_t kLeastReserveBytes = int64_t{3} << 30;
constexpr size_t kReadsAtOnce = 8;
constexpr uint64_t kLargestPinnedBytes = 64 << 20;

std::function<int64_t()> SpareBytesOn(c10::Device gpu) {
  at::empty({1}, gpu);  // The allocator has no statistics until it is used.
  const GpuMemory memory = MemoryOfGpu(gpu.index());
  if (memory.total == 0) return nullptr;
  // The rest is for kernels' code, and for what the allocator cannot use.
  const auto free = static_cast<int64_t>(memory.free);
  const int64_t usable =
      free - std::max(free / 12, std::min(free / 2, kLeastReserveBytes));
  return [gpu, usable] {
    return usable - c10::getDeviceAllocator(at::kCUDA)
                        ->getDeviceStats(gpu.index())
                        .allocated_bytes[0]
                        .current;
  };
}

int64_t HostMemoryBytes() {
  return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
}

at::Tensor HostBytes(uint64_t count) {
  return at::empty({static_cast<int64_t>(count)}, at::kByte);
}

absl::StatusOr<c10::OperatorHandle> FindHandle(const pb::Op& op) {
  const c10::OperatorName name(op.site().op(), op.overload());
  auto handle = c10::Dispatcher::singleton().findSchema(name);
  if (!handle && absl::StartsWith(name.name, "torchvision::")) {
    NANHOUND_RETURN_IF_ERROR(LoadTorchvision());
    handle = c10::Dispatcher::singleton().findSchema(name);
  }
  if (handle) return *handle;
  return absl::NotFoundError(
      absl::StartsWith(name.name, "aten::")
          ? "torch " NANHOUND_TORCH_BUILD " has no such op"
          : "no loaded library has it; name the one that does with --load");
}

}  // namespace

absl::StatusOr<std::unique_ptr<LoadedSlice>> LoadedSlice::Create(
    const pb::Slice& slice, const TraceReader& trace, const std::string& device,
    bool asserted) {
  auto loaded = absl::WrapUnique(new LoadedSlice(slice, trace));
  loaded->asserted_ = asserted;
  NANHOUND_ASSIGN_OR_RETURN(
      loaded->layout_,
      CheckSlice(slice, [&](uint64_t blob) { return trace.BlobBytes(blob); }));
  NANHOUND_RETURN_IF_ERROR(loaded->ChooseDevice(device));
  // A GPU refuses what does not fit, but the host would kill the process.
  const int64_t peak = loaded->layout_.peak_bytes;
  if (peak >
      HostMemoryBytes() / (loaded->device_.is_cpu() ? kCopiesInMemory : 1)) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the slice uses ", peak >> 20,
                     " MiB at once, which is too much for "
                     "this machine's memory"));
  }
  for (int i = 0; i < slice.ops_size(); ++i) {
    const absl::StatusOr<const OpInfo*> info = loaded->FindOp(slice.ops(i));
    if (!info.ok()) return AboutOp(slice, i, info.status());
    loaded->infos_.push_back(*info);
  }
  loaded->FindUses();
  const bool may_not_fit =
      loaded->device_.is_cuda() && !slice.subjects().empty();
  loaded->LimitMemory(may_not_fit ? SpareBytesOn(loaded->device_) : nullptr);
  return loaded;
}

absl::Status LoadedSlice::ChooseDevice(const std::string& name) {
  for (const pb::Storage& storage : slice_.storages()) {
    recorded_on_gpu_ |= !IsOnHost(storage);
  }
  if (name == "cpu" || (name.empty() && !(recorded_on_gpu_ && at::hasCUDA()))) {
    return absl::OkStatus();
  }
  uint32_t index = 0;
  absl::string_view number = name;
  if (!name.empty() && name != "cuda" &&
      !(absl::ConsumePrefix(&number, "cuda:") &&
        absl::SimpleAtoi(number, &index))) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the device must be cpu, cuda or cuda:N, not '", Printable(name), "'"));
  }
  if (!at::hasCUDA() || index >= GpuCount()) {
    return absl::FailedPreconditionError(
        absl::StrCat("this machine has no device ", Printable(name)));
  }
  device_ = c10::Device(at::kCUDA, static_cast<c10::DeviceIndex>(index));
  return absl::OkStatus();
}

absl::StatusOr<const OpInfo*> LoadedSlice::FindOp(const pb::Op& op) {
  std::unique_ptr<OpInfo>& known =
      known_ops_[absl::StrCat(op.site().op(), ".", op.overload())];
  if (known != nullptr) return known.get();
  NANHOUND_ASSIGN_OR_RETURN(const c10::OperatorHandle handle, FindHandle(op));
  auto info = std::make_unique<OpInfo>(handle);
  if (info->type() != OpInfo::Type::kCompute &&
      info->type() != OpInfo::Type::kAllocation) {
    return absl::PermissionDeniedError(
        "it is refused, because it computes no tensor by itself");
  }
  // A random op may not need a kernel: its outputs are saved. One on sparse
  // tensors is refused later, for that reason.
  const bool holds_all = absl::c_none_of(
      op.arguments(),
      [](const pb::Argument& argument) { return argument.has_unsupported(); });
  if (device_.is_cpu() && op.generator_state().empty() && holds_all &&
      !handle.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU) &&
      !HasStandIn(*info)) {
    return absl::UnimplementedError(
        "it has no CPU kernel, so it needs a machine with a GPU");
  }
  known = std::move(info);
  return known.get();
}

c10::Device LoadedSlice::DeviceFor(bool on_host) const {
  return on_host && recorded_on_gpu_ ? c10::Device(at::kCPU) : device_;
}

c10::Device LoadedSlice::DeviceOf(const pb::Tensor& tensor) const {
  return DeviceFor(
      IsOnHost(slice_.storages(static_cast<int>(tensor.storage()))));
}

void LoadedSlice::FindUses() {
  uses_.resize(slice_.storages_size());
  for (int op = 0; op < slice_.ops_size(); ++op) {
    for (const pb::Tensor* tensor : AllTensors(slice_.ops(op))) {
      uses_[tensor->storage()].push_back(op);
      if (tensor->blob() != 0)
        blobs_.try_emplace(tensor->blob(), Blob{tensor, op});
    }
  }
}

std::optional<int> LoadedSlice::NextUse(uint32_t storage, int op) const {
  const auto next = absl::c_upper_bound(uses_[storage], op);
  return next == uses_[storage].end() ? std::nullopt : std::optional(*next);
}

absl::StatusOr<at::Tensor> LoadedSlice::ReadBlob(
    const pb::Tensor& tensor) const {
  NANHOUND_ASSIGN_OR_RETURN(const uint64_t size,
                            trace_.BlobBytes(tensor.blob()));
  const c10::Device device = DeviceOf(tensor);
  // Torch uses pinned memory again, which spares faulting in new pages.
  const at::Tensor read =
      at::empty({static_cast<int64_t>(size)},
                at::dtype(at::kByte).pinned_memory(
                    device.is_cuda() && size <= kLargestPinnedBytes));
  NANHOUND_RETURN_IF_ERROR(trace_.ReadBlob(
      tensor.blob(), {static_cast<char*>(read.data_ptr()), size}));
  return read.to(device);
}

// A step loads gigabytes, so the loads that come next are read at the same
// time.
absl::Status LoadedSlice::ReadFrom(const pb::Tensor& first) {
  std::vector<std::pair<Blob*, std::future<absl::StatusOr<at::Tensor>>>> reads;
  Blob& wanted = blobs_.try_emplace(first.blob(), Blob{&first}).first->second;
  const size_t most = slice_.subjects().empty() ? 1 : kReadsAtOnce;
  for (auto it = blobs_.find(first.blob());
       it != blobs_.end() && reads.size() < most; ++it) {
    Blob& blob = it->second;
    if (blob.bytes && !blob.bytes->dropped()) break;
    reads.emplace_back(&blob,
                       std::async(&blob == &wanted ? std::launch::deferred
                                                   : std::launch::async,
                                  [&] { return ReadBlob(*blob.tensor); }));
  }
  for (auto& [blob, read] : reads) {
    NANHOUND_ASSIGN_OR_RETURN(at::Tensor bytes, read.get());
    blob->bytes = shelf_->Put(std::move(bytes), blob->op, /*may_drop=*/true);
  }
  return absl::OkStatus();
}

absl::StatusOr<at::Tensor> LoadedSlice::Saved(const pb::Tensor& tensor) {
  const auto known = blobs_.find(tensor.blob());
  if (known == blobs_.end() || !known->second.bytes ||
      known->second.bytes->dropped()) {
    NANHOUND_RETURN_IF_ERROR(ReadFrom(tensor));
  }
  const at::Tensor bytes = blobs_[tensor.blob()].bytes->Get();
  NANHOUND_ASSIGN_OR_RETURN(const c10::ScalarType dtype,
                            ParseDtype(tensor.dtype()));
  const std::vector<int64_t> sizes = StoredSizes(tensor);
  return ViewOf(bytes.storage(), dtype, sizes, c10::contiguous_strides(sizes),
                0);
}

void ApplySettings(const pb::Environment& environment) {
  at::Context& context = at::globalContext();
  for (const auto& [name, text] : environment.settings()) {
    const bool on = text == "true";
    if (name == "allow_tf32_cublas") context.setAllowTF32CuBLAS(on);
    if (name == "allow_tf32_cudnn") context.setAllowTF32CuDNN(on);
    if (name == "allow_fp16_reduction") context.setAllowFP16ReductionCuBLAS(on);
    if (name == "allow_bf16_reduction") context.setAllowBF16ReductionCuBLAS(on);
    if (name == "allow_fp16_accumulation") {
      context.setAllowFP16AccumulationCuBLAS(on);
    }
    if (name == "cudnn_deterministic") context.setDeterministicCuDNN(on);
    if (name == "deterministic") {
      context.setDeterministicAlgorithms(on, /*warn_only=*/true);
    }
  }
}

void ResetGenerator(c10::Device device, const std::string& state) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  if (state.empty()) {
    generator.set_current_seed(0);
    return;
  }
  const at::Tensor bytes = HostBytes(state.size());
  std::memcpy(bytes.data_ptr(), state.data(), state.size());
  generator.set_state(bytes);
}

}  // namespace nanhound::replay
