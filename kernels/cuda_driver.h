// A user's machine has no CUDA toolkit, and its torch may use CUDA 12, CUDA 13
// or none. So nanhound links no CUDA library, and finds the driver at run time.
// The driver has no "last error", so no call here can leave or clear one of the
// program's. Everything is thread-safe, and lasts until the process ends.
#ifndef NANHOUND_KERNELS_CUDA_DRIVER_H_
#define NANHOUND_KERNELS_CUDA_DRIVER_H_

#include <cuda.h>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

// Every driver has these from CUDA 12.0 on.
#define NANHOUND_FOR_EACH_DRIVER_CALL(X)         \
  X(cuCtxPopCurrent)                             \
  X(cuCtxPushCurrent)                            \
  X(cuCtxSynchronize)                            \
  X(cuDeviceGet)                                 \
  X(cuDeviceGetAttribute)                        \
  X(cuDeviceGetName)                             \
  X(cuDevicePrimaryCtxRetain)                    \
  X(cuDriverGetVersion)                          \
  X(cuGetErrorString)                            \
  X(cuInit)                                      \
  X(cuKernelGetFunction)                         \
  X(cuLaunchKernel)                              \
  X(cuLibraryGetKernel)                          \
  X(cuLibraryLoadData)                           \
  X(cuMemAlloc)                                  \
  X(cuMemFree)                                   \
  X(cuMemFreeHost)                               \
  X(cuMemGetInfo)                                \
  X(cuMemHostAlloc)                              \
  X(cuMemsetD8Async)                             \
  X(cuOccupancyMaxActiveBlocksPerMultiprocessor) \
  X(cuStreamCreate)                              \
  X(cuStreamDestroy)                             \
  X(cuStreamIsCapturing)                         \
  X(cuStreamQuery)                               \
  X(cuStreamSynchronize)                         \
  X(cuThreadExchangeStreamCaptureMode)

namespace nanhound::cuda {

struct Driver {
  // NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a name.
#define NANHOUND_DECLARE(name) decltype(&::name) name = nullptr;
  NANHOUND_FOR_EACH_DRIVER_CALL(NANHOUND_DECLARE)
#undef NANHOUND_DECLARE

  // Unless this is OK, none of the functions may be called.
  absl::Status status;
};

// The first call loads and initialises it.
const Driver& TheDriver();

// Runs `body` in the device's primary context, which is the one that torch
// uses, and leaves the thread's current device as it was. If there is no driver
// or no such device, it fails without running it.
CUresult InContext(int ordinal,
                   absl::FunctionRef<CUresult(const Driver&)> body);

// kAborted, unless memory ran out or a graph is being captured.
absl::Status ToStatus(CUresult result);

}  // namespace nanhound::cuda

#endif  // NANHOUND_KERNELS_CUDA_DRIVER_H_
