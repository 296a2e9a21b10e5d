#undef NDEBUG
#include <cassert>

#include "tests/kernels/failing_kernel.h"

namespace nanhound {
namespace {

__global__ void FailingKernel(int index) { assert(index < 0); }

}  // namespace

void LaunchFailingKernel(cudaStream_t stream) {
  FailingKernel<<<1, 1, 0, stream>>>(1);
}

void LoadFailingKernel() {
  FailingKernel<<<1, 1>>>(-1);
  cudaDeviceSynchronize();
}

}  // namespace nanhound
