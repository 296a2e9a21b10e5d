// The tracer's seam to CUDA. For the CPU, and in a build without CUDA, each
// function gives the trivial answer. All are thread-safe.
#ifndef NANHOUND_TRACER_BASE_DEVICE_H_
#define NANHOUND_TRACER_BASE_DEVICE_H_

#include <c10/core/Device.h>

#include <cstdint>
#include <exception>

#include "absl/status/status.h"
#include "kernels/scanner.h"
#include "proto/trace.pb.h"
#include "tracer/record/window_budget.h"

namespace nanhound {

inline constexpr int kDeviceSlots = 65;

// An index below kDeviceSlots, for a device that CanScan().
inline int SlotOf(c10::Device device) {
  return device.is_cpu() ? 0 : device.index() + 1;
}

bool CanScan(c10::Device device);

Stream CurrentStream(c10::Device device);

// Whether the stream is being captured into a CUDA graph.
bool IsCapturing(Stream stream);

// Both fail once a kernel has destroyed the device's context.
absl::Status Synchronize(c10::Device device, Stream stream);
absl::Status SynchronizeDevice(c10::Device device);

// Whether an allocation failed, on the host or on a device.
bool IsOutOfMemory(const std::exception& error);

// After this, no GPU tensor is touched again: the context is gone.
void MarkGpuLost();
bool IsLost(c10::Device device);

// Too slow to call for every op. Not thread-safe.
DeviceMemory MemoryOf(c10::Device device);

// Adds the GPU and the CUDA versions. It must be a device that is in use.
void DescribeDevice(c10::Device device, pb::Environment* environment);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_BASE_DEVICE_H_
