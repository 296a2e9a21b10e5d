// The tracer's seam to CUDA. For the CPU, and in a build without CUDA, each
// function gives the trivial answer. All are thread-safe.
#ifndef NANHOUND_TRACER_BASE_DEVICE_H_
#define NANHOUND_TRACER_BASE_DEVICE_H_

#include <c10/core/Allocator.h>
#include <c10/core/Device.h>
#include <c10/core/Stream.h>

#include <cstdint>
#include <exception>

#include "absl/status/status.h"
#include "kernels/gpu.h"  // IWYU pragma: export
#include "kernels/scanner.h"
#include "proto/trace.pb.h"
#include "tracer/base/device_memory.h"

namespace nanhound {

inline constexpr int kDeviceSlots = 65;

// An index below kDeviceSlots, for a device that CanScan().
inline int SlotOf(c10::Device device) {
  return device.is_cpu() ? 0 : device.index() + 1;
}

// Whether nanhound and torch were both built with CUDA.
bool CanScanGpus();

inline bool CanScan(c10::Device device) {
  if (!device.is_cuda()) return device.is_cpu();
  static const bool gpus = CanScanGpus();
  return gpus && device.index() >= 0 && SlotOf(device) < kDeviceSlots;
}

// Whether the thread's stream on that GPU is capturing a graph.
bool IsCapturingOn(c10::Device gpu);

// Inside a DefaultStreamScope, this is never a stream that the program owns.
Stream CurrentStream(c10::Device device);

// The tracer queues work long after an op, by when the owner of an external
// stream (CuPy, DALI, TensorRT) may have destroyed it. So while this lives, a
// thread on such a stream waits for it and works on the default stream. At its
// end, it waits for that work and goes back. Scopes do not nest.
class DefaultStreamScope {
 public:
  DefaultStreamScope();
  DefaultStreamScope(const DefaultStreamScope&) = delete;
  DefaultStreamScope& operator=(const DefaultStreamScope&) = delete;
  ~DefaultStreamScope();
};

// Whether torch did not make the stream, so that its owner may destroy it.
bool IsExternal(const c10::Stream& stream);

// For the calling thread, inside a DefaultStreamScope.
bool OnExternalStream(c10::Device device);

// Counts the calling thread's way into (1) and out of (-1) a block of
// `torch.cuda.use_mem_pool`.
void CountUserPools(int change);
bool InUserPool();

// Both fail once a kernel has destroyed the device's context.
absl::Status Synchronize(c10::Device device, Stream stream);
absl::Status SynchronizeDevice(c10::Device device);

// Whether an allocation failed, on the host or on a device.
bool IsOutOfMemory(const std::exception& error);

// After this, no GPU tensor is touched again: the context is gone.
void MarkGpuLost();
bool IsLost(c10::Device device);

// The one that the program's tensors come from.
c10::Allocator* AllocatorOf(c10::Device device);

// Too slow to call for every op. Not thread-safe.
DeviceMemory MemoryOf(c10::Device device);

// Adds the GPU and the CUDA versions. It must be a device that is in use.
void DescribeDevice(c10::Device device, pb::Environment* environment);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_BASE_DEVICE_H_
