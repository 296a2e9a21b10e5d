#include "tracer/base/device.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/Exception.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <fstream>
#include <new>
#include <optional>
#include <string>

#include "absl/algorithm/container.h"
#include "absl/container/inlined_vector.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "tracer/base/loaded_torch.h"

#ifdef NANHOUND_WITH_CUDA
#include <c10/cuda/CUDACachingAllocator.h>
#endif

namespace nanhound {
namespace {

constexpr int64_t kMaxHostBytes = int64_t{10} << 30;

std::atomic<bool> gpu_lost = false;
thread_local int user_pools = 0;

DeviceMemory HostMemory() {
  const int64_t page = sysconf(_SC_PAGESIZE);
  int64_t total = sysconf(_SC_PHYS_PAGES) * page;
  if (int64_t limit = 0; std::ifstream("/sys/fs/cgroup/memory.max") >> limit) {
    total = std::min(total, limit);
  }
  int64_t mapped = 0, resident = 0, unused = 0, data = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident >> unused >> unused >>
      unused >> data;
  int64_t spare = total - resident * page;
  for (const auto& [resource, pages] :
       {std::pair(RLIMIT_AS, mapped), std::pair(RLIMIT_DATA, data)}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) {
      continue;
    }
    spare =
        std::min(spare, static_cast<int64_t>(limit.rlim_cur) - pages * page);
  }
  // The program needs the host's memory for much else, so only a part counts.
  return {std::min(total, kMaxHostBytes), resident * page, spare};
}

}  // namespace

bool IsOutOfMemory(const std::exception& error) {
  if (dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
      dynamic_cast<const std::bad_alloc*>(&error) != nullptr) {
    return true;
  }
  // The CPU allocator, the CUDA runtime and NVIDIA's libraries have no type of
  // their own for it, and Python's MemoryError arrives as text.
  const absl::string_view message = error.what();
  return absl::c_any_of(
      std::array{"can't allocate memory", "out of memory", "ALLOC_FAILED",
                 "ALLOCATION_FAILED", "MemoryError"},
      [&](const char* words) { return absl::StrContains(message, words); });
}

bool IsExternal(const c10::Stream& stream) {
  // An external stream's id is its address. Torch's own ids are odd, or 0.
  return stream.device().is_cuda() && stream.id() != 0 && stream.id() % 2 == 0;
}

void CountUserPools(int change) { user_pools += change; }
bool InUserPool() { return user_pools > 0; }

void MarkGpuLost() { gpu_lost = true; }
bool IsLost(c10::Device device) { return !device.is_cpu() && gpu_lost; }

absl::Status Synchronize(c10::Device device, Stream stream) {
  return device.is_cuda() ? SynchronizeGpuStream(device.index(), stream)
                          : absl::OkStatus();
}

absl::Status SynchronizeDevice(c10::Device device) {
  return device.is_cuda() ? SynchronizeGpu(device.index()) : absl::OkStatus();
}

#ifdef NANHOUND_WITH_CUDA

namespace {

using CudaAllocator = c10::cuda::CUDACachingAllocator::CUDAAllocator;

// The two things of libc10_cuda.so that c10's interface to all devices lacks.
struct TorchCuda {
  void* library = LoadedLibrary("libc10_cuda.so");
  // CUDAStream::stream(). A CUDAStream holds a c10::Stream and nothing else.
  Stream (*handle_of)(const c10::Stream*) =
      SymbolIn<Stream(const c10::Stream*)>(
          library, "_ZNK3c104cuda10CUDAStream6streamEv");
  std::atomic<CudaAllocator*>* allocator =
      SymbolIn<std::atomic<CudaAllocator*>>(
          library, "_ZN3c104cuda20CUDACachingAllocator9allocatorE");
};
static_assert(sizeof(c10::cuda::CUDAStream) == sizeof(c10::Stream));

// Null in a torch with no CUDA.
const TorchCuda* FindTorchCuda() {
  static const TorchCuda found;
  return found.handle_of && found.allocator ? &found : nullptr;
}

const c10::impl::DeviceGuardImplInterface& CudaStreams() {
  return *c10::impl::getDeviceGuardImpl(c10::kCUDA);
}

// Set while the thread is in a DefaultStreamScope: the streams that it left.
thread_local std::optional<absl::InlinedVector<c10::Stream, 1>> left_streams;

std::string VersionText(int version) {
  return absl::StrCat(version / 1000, ".", version % 1000 / 10);
}

}  // namespace

bool CanScanGpus() { return FindTorchCuda() != nullptr; }

bool IsCapturingOn(c10::Device gpu) {
  // The default stream cannot be captured, and this is asked at every op.
  return CudaStreams().getStream(gpu).id() != 0 &&
         IsCapturing(CurrentStream(gpu));
}

Stream CurrentStream(c10::Device device) {
  const TorchCuda* cuda = device.is_cuda() ? FindTorchCuda() : nullptr;
  if (cuda == nullptr) return nullptr;
  const c10::Stream current = CudaStreams().getStream(device);
  const Stream handle = cuda->handle_of(&current);
  if (!IsExternal(current) || !left_streams || IsCapturing(handle)) {
    return handle;
  }
  // If a kernel has failed, the next scan finds that out.
  Synchronize(device, handle).IgnoreError();
  left_streams->push_back(current);
  const c10::Stream standing_in = CudaStreams().getDefaultStream(device);
  CudaStreams().exchangeStream(standing_in);
  return cuda->handle_of(&standing_in);
}

DefaultStreamScope::DefaultStreamScope() { left_streams.emplace(); }

DefaultStreamScope::~DefaultStreamScope() {
  for (const c10::Stream& left : *left_streams) {
    Synchronize(left.device(), nullptr).IgnoreError();
    CudaStreams().exchangeStream(left);
  }
  left_streams.reset();
}

bool OnExternalStream(c10::Device device) {
  CurrentStream(device);
  return !left_streams->empty();
}

c10::Allocator* AllocatorOf(c10::Device device) {
  if (!device.is_cuda()) return c10::GetAllocator(c10::kCPU);
  // c10::GetAllocator() does not learn of a pluggable allocator.
  const TorchCuda* cuda = FindTorchCuda();
  return cuda ? cuda->allocator->load() : c10::GetAllocator(c10::kCUDA);
}

DeviceMemory MemoryOf(c10::Device device) {
  if (!device.is_cuda() || !CanScan(device)) return HostMemory();
  CudaAllocator& allocator = *FindTorchCuda()->allocator->load();
  // An allocator of the user's own keeps no statistics.
  if (allocator.name() == "pluggable") {
    const auto [free, total] = MemoryOfGpu(device.index());
    return {static_cast<int64_t>(total), static_cast<int64_t>(total - free),
            static_cast<int64_t>(free)};
  }
  // Asking the driver is slow, so it is asked only when the allocator did.
  static struct {
    int64_t reserved = -1;
    GpuMemory card;
  } seen[kDeviceSlots];
  auto& last = seen[SlotOf(device)];
  const auto stats = allocator.getDeviceStats(device.index());
  if (last.reserved != stats.reserved_bytes[0].current) {
    last = {stats.reserved_bytes[0].current, MemoryOfGpu(device.index())};
  }
  const double fraction = allocator.getMemoryFraction(device.index());
  // With no limit set, cudaMallocAsync's backend gives a huge fraction.
  const int64_t allowed =
      (fraction > 0 && fraction < 1 ? fraction : 1) * last.card.total;
  const int64_t reach =
      std::min<int64_t>(allowed, last.card.free + last.reserved);
  const int64_t used = stats.allocated_bytes[0].current;
  return {allowed, used, reach - used};
}

void DescribeDevice(c10::Device device, pb::Environment* environment) {
  if (!device.is_cuda()) return;
  auto& versions = *environment->mutable_versions();
  auto* runtime_version = SymbolIn<int(int*)>(LoadedLibrary("libc10_cuda.so"),
                                              "cudaRuntimeGetVersion");
  if (int version = 0; runtime_version && runtime_version(&version) == 0) {
    versions["CUDA"] = VersionText(version);
  }
  if (const int version = GpuDriverVersion(); version != 0) {
    versions["driver"] = absl::StrCat("for CUDA ", VersionText(version));
  }
  if (std::string version;
      std::ifstream("/sys/module/nvidia/version") >> version) {
    versions["driver"] = absl::StrCat(version, " ", versions["driver"]);
  }
  environment->set_gpu(NameOfGpu(device.index()));
}

#else

bool CanScanGpus() { return false; }
bool IsCapturingOn(c10::Device) { return false; }
Stream CurrentStream(c10::Device) { return nullptr; }
DefaultStreamScope::DefaultStreamScope() = default;
DefaultStreamScope::~DefaultStreamScope() = default;
bool OnExternalStream(c10::Device) { return false; }
c10::Allocator* AllocatorOf(c10::Device) {
  return c10::GetAllocator(c10::kCPU);
}
DeviceMemory MemoryOf(c10::Device) { return HostMemory(); }
void DescribeDevice(c10::Device, pb::Environment*) {}

#endif

}  // namespace nanhound
