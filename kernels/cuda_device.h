#ifndef NANHOUND_KERNELS_CUDA_DEVICE_H_
#define NANHOUND_KERNELS_CUDA_DEVICE_H_

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace nanhound::cuda {

// Every call that the scanner makes to CUDA. None changes the thread's current
// device, leaves or clears an error that is not its own, or disturbs a graph
// capture. Not thread-safe.
class Device {
 public:
  // Zeroed, and alive as long as the Device.
  struct Memory {
    void* pinned = nullptr;  // Kernels use the same address.
    void* device = nullptr;
  };

  static absl::StatusOr<std::unique_ptr<Device>> Open(int ordinal);

  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  // Safe after the context has died.
  ~Device();

  absl::StatusOr<Memory> Allocate(size_t pinned_bytes, size_t device_bytes);

  // Keeps the destructor from freeing memory that a kernel will still write.
  void LeakMemory() { memory_.clear(); }

  // How many blocks of `kernel` the device runs at once. This also loads the
  // kernel, which could otherwise make its first launch wait for the device.
  absl::StatusOr<uint32_t> ResidentBlocks(const void* kernel);

  // Refuses a capturing stream, whose graph would run the kernel at any time.
  absl::Status Launch(const void* kernel, uint32_t blocks, void* params,
                      cudaStream_t stream);

  // Spins until `ready()`, which work on `stream` brings about.
  absl::Status Wait(absl::FunctionRef<bool()> ready, cudaStream_t stream,
                    absl::Duration patience);

 private:
  Device() = default;

  // Runs `body`, which returns a cudaError_t, in the device's context.
  template <typename Body>
  cudaError_t InContext(const Body& body);

  // The error that killed the context, if any.
  cudaError_t ContextError(cudaStream_t stream);

  // The driver's stack of contexts is used, since going back with
  // cudaSetDevice would create a context on a device that the thread never
  // used.
  decltype(&cuCtxPushCurrent) push_context_ = nullptr;
  decltype(&cuCtxPopCurrent) pop_context_ = nullptr;
  CUcontext context_ = nullptr;
  int multiprocessors_ = 0;
  std::vector<Memory> memory_;
};

}  // namespace nanhound::cuda

#endif  // NANHOUND_KERNELS_CUDA_DEVICE_H_
