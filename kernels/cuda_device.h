#ifndef NANHOUND_KERNELS_CUDA_DEVICE_H_
#define NANHOUND_KERNELS_CUDA_DEVICE_H_

#include <cuda.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "kernels/cuda_params.h"

namespace nanhound::cuda {

// Every call that the scanner makes to CUDA. None changes the thread's current
// device or disturbs a graph capture. Not thread-safe.
class Device {
 public:
  // Zeroed, and alive as long as the Device.
  struct Memory {
    void* pinned = nullptr;  // Kernels use the same address.
    void* device = nullptr;
  };

  // Loads the kernels, which could otherwise make a first launch wait for the
  // device.
  static absl::StatusOr<std::unique_ptr<Device>> Open(int ordinal);

  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  // Safe after the context has died.
  ~Device();

  absl::StatusOr<Memory> Allocate(size_t pinned_bytes, size_t device_bytes);

  // Keeps the destructor from freeing memory that a kernel will still write.
  void LeakMemory() { memory_.clear(); }

  // How many blocks of `kernel` the device runs at once.
  absl::StatusOr<uint32_t> ResidentBlocks(Kernel kernel);

  // Refuses a capturing stream, whose graph would run the kernel at any time.
  absl::Status Launch(Kernel kernel, uint32_t blocks, void* params,
                      CUstream stream);

  // Spins until `ready()`, which work on `stream` brings about.
  absl::Status Wait(absl::FunctionRef<bool()> ready, CUstream stream,
                    absl::Duration patience);

 private:
  explicit Device(int ordinal) : ordinal_(ordinal) {}

  // The error that killed the context, if any.
  CUresult ContextError(CUstream stream) const;

  int ordinal_;
  std::array<CUfunction, std::size(kKernelNames)> functions_ = {};
  int multiprocessors_ = 0;
  std::vector<Memory> memory_;
};

}  // namespace nanhound::cuda

#endif  // NANHOUND_KERNELS_CUDA_DEVICE_H_
