// The kernels' entry points. nvcc makes one image of this file, for every card.
// cuda_image.cc embeds it, and the driver finds each kernel by its name.
#include "kernels/copy_kernel.cuh"
#include "kernels/gather_kernel.cuh"
#include "kernels/index_kernel.cuh"
#include "kernels/scan_kernel.cuh"

namespace nanhound::cuda {

extern "C" __global__ void __launch_bounds__(kThreads, 4)
    nanhound_scan_few(const __grid_constant__ FewScans params) {
  Scan(params);
}

extern "C" __global__ void __launch_bounds__(kThreads, 4)
    nanhound_scan_many(const __grid_constant__ ManyScans params) {
  Scan(params);
}

extern "C" __global__ void __launch_bounds__(kThreads, 4)
    nanhound_copy_few(const __grid_constant__ FewCopies params) {
  Copy(params);
}

extern "C" __global__ void __launch_bounds__(kThreads, 4)
    nanhound_copy_many(const __grid_constant__ ManyCopies params) {
  Copy(params);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    nanhound_check_indices(const __grid_constant__ IndexParams params) {
  CheckIndices(params);
}

extern "C" __global__ void __launch_bounds__(kThreads, 4)
    nanhound_copy_rows(const __grid_constant__ GatherParams params) {
  GatherRows(params);
}

}  // namespace nanhound::cuda
