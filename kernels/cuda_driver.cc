#include "kernels/cuda_driver.h"

#include <dlfcn.h>

#include <array>
#include <atomic>

#include "absl/strings/str_cat.h"

namespace nanhound::cuda {
namespace {

constexpr int kMaxDevices = 128;

const char* Words(const Driver& driver, CUresult result) {
  const char* words = nullptr;
  driver.cuGetErrorString(result, &words);
  return words != nullptr ? words : "an unknown CUDA error";
}

absl::Status Load(Driver& driver) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) return absl::UnavailableError(dlerror());
  const char* missing = nullptr;
  const auto find = [&]<typename Function>(Function& function,
                                           const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    if (function == nullptr) missing = name;
  };
  // Through a second macro, since cuda.h turns cuMemAlloc into cuMemAlloc_v2.
#define NANHOUND_QUOTE(name) #name
#define NANHOUND_FIND(name) find(driver.name, NANHOUND_QUOTE(name));
  NANHOUND_FOR_EACH_DRIVER_CALL(NANHOUND_FIND)
#undef NANHOUND_FIND
#undef NANHOUND_QUOTE
  if (missing != nullptr) {
    return absl::UnavailableError(absl::StrCat(
        "the driver is older than CUDA 12.0, as it has no ", missing));
  }
  const CUresult result = driver.cuInit(0);
  return result == CUDA_SUCCESS ? absl::OkStatus()
                                : absl::UnavailableError(Words(driver, result));
}

// Like CUDA's runtime, this holds the context until the process ends.
CUresult PrimaryContext(const Driver& driver, int ordinal, CUcontext* context) {
  static std::array<std::atomic<CUcontext>, kMaxDevices> known;
  if (ordinal < 0 || ordinal >= kMaxDevices) return CUDA_ERROR_INVALID_DEVICE;
  *context = known[ordinal];
  if (*context != nullptr) return CUDA_SUCCESS;
  CUdevice device = 0;
  CUresult result = driver.cuDeviceGet(&device, ordinal);
  if (result == CUDA_SUCCESS) {
    result = driver.cuDevicePrimaryCtxRetain(context, device);
  }
  if (result == CUDA_SUCCESS) known[ordinal] = *context;
  return result;
}

}  // namespace

const Driver& TheDriver() {
  static const Driver& driver = *[] {
    auto* loaded = new Driver;
    loaded->status = Load(*loaded);
    return loaded;
  }();
  return driver;
}

CUresult InContext(int ordinal,
                   absl::FunctionRef<CUresult(const Driver&)> body) {
  const Driver& driver = TheDriver();
  if (!driver.status.ok()) return CUDA_ERROR_NOT_INITIALIZED;
  CUcontext context = nullptr;
  CUresult result = PrimaryContext(driver, ordinal, &context);
  if (result == CUDA_SUCCESS) result = driver.cuCtxPushCurrent(context);
  if (result != CUDA_SUCCESS) return result;
  result = body(driver);
  driver.cuCtxPopCurrent(&context);
  return result;
}

absl::Status ToStatus(CUresult result) {
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  const Driver& driver = TheDriver();
  if (!driver.status.ok()) return driver.status;
  switch (result) {
    case CUDA_ERROR_OUT_OF_MEMORY:
      return absl::ResourceExhaustedError(Words(driver, result));
    case CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED:
    case CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
      return absl::FailedPreconditionError("a graph is being captured");
    default:
      return absl::AbortedError(Words(driver, result));
  }
}

}  // namespace nanhound::cuda
