// What the tracer asks of a GPU besides scans. All are thread-safe, and leave
// the thread's current device alone. `device` must be one that the program
// uses. In a build without CUDA, each gives the trivial answer.
#ifndef NANHOUND_KERNELS_GPU_H_
#define NANHOUND_KERNELS_GPU_H_

#include <cstddef>
#include <string>

#include "absl/status/status.h"
#include "kernels/scanner.h"

namespace nanhound {

// Both fail, with kAborted, once a kernel has destroyed the device's context.
absl::Status SynchronizeGpuStream(int device, Stream stream);
absl::Status SynchronizeGpu(int device);

// Whether the stream is being captured into a CUDA graph.
bool IsCapturing(Stream stream);

struct GpuMemory {
  size_t free = 0;
  size_t total = 0;
};

// These three give zeros, or no text, where the driver does not answer.
GpuMemory MemoryOfGpu(int device);
std::string NameOfGpu(int device);
int GpuDriverVersion();  // 12040 is for CUDA 12.4.

}  // namespace nanhound

#endif  // NANHOUND_KERNELS_GPU_H_
