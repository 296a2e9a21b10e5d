#include "kernels/scanner.h"

namespace nanhound {

absl::StatusOr<std::unique_ptr<Scanner>> MakeCudaScanner(int /*device*/) {
  return absl::UnimplementedError("this nanhound was built without CUDA");
}

}  // namespace nanhound
