#ifndef NANHOUND_TESTS_KERNELS_FAILING_KERNEL_H_
#define NANHOUND_TESTS_KERNELS_FAILING_KERNEL_H_

#include <cuda_runtime_api.h>

namespace nanhound {

// A first launch may wait for the device, so do this before holding a stream.
void LoadFailingKernel();

// Queues a kernel that fails an assert, which kills the context.
void LaunchFailingKernel(cudaStream_t stream);

}  // namespace nanhound

#endif  // NANHOUND_TESTS_KERNELS_FAILING_KERNEL_H_
