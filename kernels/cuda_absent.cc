#include "kernels/gpu.h"
#include "kernels/scanner.h"

namespace nanhound {

absl::StatusOr<std::unique_ptr<Scanner>> MakeCudaScanner(int /*device*/) {
  return absl::UnimplementedError("this nanhound was built without CUDA");
}

absl::Status SynchronizeGpuStream(int /*device*/, Stream /*stream*/) {
  return absl::OkStatus();
}
absl::Status SynchronizeGpu(int /*device*/) { return absl::OkStatus(); }
bool IsCapturing(Stream /*stream*/) { return false; }
GpuMemory MemoryOfGpu(int /*device*/) { return {}; }
std::string NameOfGpu(int /*device*/) { return ""; }
int GpuDriverVersion() { return 0; }

}  // namespace nanhound
