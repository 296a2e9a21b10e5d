#include <array>

#include "kernels/cuda_driver.h"
#include "kernels/gpu.h"

namespace nanhound {

absl::Status SynchronizeGpuStream(int device, Stream stream) {
  return cuda::ToStatus(
      cuda::InContext(device, [&](const cuda::Driver& driver) {
        return driver.cuStreamSynchronize(static_cast<CUstream>(stream));
      }));
}

absl::Status SynchronizeGpu(int device) {
  return cuda::ToStatus(cuda::InContext(device, [](const cuda::Driver& driver) {
    return driver.cuCtxSynchronize();
  }));
}

bool IsCapturing(Stream stream) {
  if (stream == nullptr) return false;  // The default stream cannot be.
  const cuda::Driver& driver = cuda::TheDriver();
  if (!driver.status.ok()) return false;
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  driver.cuStreamIsCapturing(static_cast<CUstream>(stream), &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

GpuMemory MemoryOfGpu(int device) {
  GpuMemory memory;
  cuda::InContext(device, [&](const cuda::Driver& driver) {
    return driver.cuMemGetInfo(&memory.free, &memory.total);
  });
  return memory;
}

std::string NameOfGpu(int device) {
  // Outside the context, which a failed kernel may have destroyed.
  const cuda::Driver& driver = cuda::TheDriver();
  std::array<char, 256> name = {};
  if (CUdevice handle = 0;
      driver.status.ok() &&
      driver.cuDeviceGet(&handle, device) == CUDA_SUCCESS) {
    driver.cuDeviceGetName(name.data(), name.size() - 1, handle);
  }
  return name.data();
}

int GpuDriverVersion() {
  const cuda::Driver& driver = cuda::TheDriver();
  int version = 0;
  if (driver.status.ok()) driver.cuDriverGetVersion(&version);
  return version;
}

}  // namespace nanhound
