#include "kernels/cuda_device.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <thread>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "kernels/cuda_driver.h"

// From cuda_image.cc.
extern "C" const char nanhound_cuda_image[];

namespace nanhound::cuda {
namespace {

constexpr absl::Duration kContextCheckPeriod = absl::Milliseconds(1);

// Otherwise an allocation or a query would abort a capture on any stream.
CUresult InRelaxedContext(int ordinal,
                          absl::FunctionRef<CUresult(const Driver&)> body) {
  return InContext(ordinal, [&](const Driver& driver) {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    driver.cuThreadExchangeStreamCaptureMode(&mode);
    const CUresult result = body(driver);
    driver.cuThreadExchangeStreamCaptureMode(&mode);
    return result;
  });
}

// For the current context. The image is loaded once, for all devices.
CUresult FindKernel(const Driver& driver, const char* name,
                    CUfunction* function) {
  static CUlibrary library = nullptr;
  static const CUresult loaded = driver.cuLibraryLoadData(
      &library, nanhound_cuda_image, nullptr, nullptr, 0, nullptr, nullptr, 0);
  if (loaded != CUDA_SUCCESS) return loaded;
  CUkernel kernel = nullptr;
  const CUresult result = driver.cuLibraryGetKernel(&kernel, library, name);
  if (result != CUDA_SUCCESS) return result;
  return driver.cuKernelGetFunction(function, kernel);
}

CUresult RequireNoCapture(const Driver& driver, CUstream stream) {
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult result = driver.cuStreamIsCapturing(stream, &capture);
  if (result != CUDA_SUCCESS) return result;
  return capture == CU_STREAM_CAPTURE_STATUS_NONE
             ? CUDA_SUCCESS
             : CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

// On a stream of its own, so as not to wait for the host's work.
CUresult ZeroNow(const Driver& driver, CUdeviceptr memory, size_t bytes) {
  CUstream stream = nullptr;
  CUresult result = driver.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING);
  if (result != CUDA_SUCCESS) return result;
  result = driver.cuMemsetD8Async(memory, 0, bytes, stream);
  if (result == CUDA_SUCCESS) result = driver.cuStreamSynchronize(stream);
  driver.cuStreamDestroy(stream);
  return result;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> Device::Open(int ordinal) {
  auto device = absl::WrapUnique(new Device(ordinal));
  const absl::Status status =
      ToStatus(InRelaxedContext(ordinal, [&](const Driver& driver) {
        CUdevice handle = 0;
        CUresult result = driver.cuDeviceGet(&handle, ordinal);
        if (result != CUDA_SUCCESS) return result;
        for (size_t i = 0; i < device->functions_.size(); ++i) {
          result = FindKernel(driver, kKernelNames[i], &device->functions_[i]);
          if (result != CUDA_SUCCESS) return result;
        }
        return driver.cuDeviceGetAttribute(
            &device->multiprocessors_, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
            handle);
      }));
  if (status.ok()) return device;
  return absl::UnavailableError(
      absl::StrCat("cannot use CUDA device ", ordinal, ": ", status.message()));
}

Device::~Device() {
  if (memory_.empty()) return;
  InRelaxedContext(ordinal_, [&](const Driver& driver) {
    for (const Memory& memory : memory_) {
      driver.cuMemFree(reinterpret_cast<CUdeviceptr>(memory.device));
      driver.cuMemFreeHost(memory.pinned);
    }
    return CUDA_SUCCESS;
  });
}

absl::StatusOr<Device::Memory> Device::Allocate(size_t pinned_bytes,
                                                size_t device_bytes) {
  Memory memory;
  const CUresult result = InRelaxedContext(ordinal_, [&](const Driver& driver) {
    CUdeviceptr address = 0;
    CUresult result = driver.cuMemAlloc(&address, device_bytes);
    if (result != CUDA_SUCCESS) return result;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it is an address.
    memory.device = reinterpret_cast<void*>(address);
    result = ZeroNow(driver, address, device_bytes);
    if (result == CUDA_SUCCESS) {
      result = driver.cuMemHostAlloc(
          &memory.pinned, pinned_bytes,
          CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_PORTABLE);
    }
    if (result != CUDA_SUCCESS) driver.cuMemFree(address);
    return result;
  });
  if (result != CUDA_SUCCESS) return ToStatus(result);
  std::memset(memory.pinned, 0, pinned_bytes);
  memory_.push_back(memory);
  return memory;
}

absl::StatusOr<uint32_t> Device::ResidentBlocks(Kernel kernel) {
  int blocks = 0;
  const CUresult result = InRelaxedContext(ordinal_, [&](const Driver& driver) {
    return driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(
        &blocks, functions_[kernel], kThreads, 0);
  });
  if (result != CUDA_SUCCESS) return ToStatus(result);
  return std::max(blocks * multiprocessors_, 1);
}

absl::Status Device::Launch(Kernel kernel, uint32_t blocks, void* params,
                            CUstream stream) {
  return ToStatus(InContext(ordinal_, [&](const Driver& driver) {
    const CUresult result = RequireNoCapture(driver, stream);
    if (result != CUDA_SUCCESS) return result;
    return driver.cuLaunchKernel(functions_[kernel], blocks, 1, 1, kThreads, 1,
                                 1, 0, stream, &params, nullptr);
  }));
}

CUresult Device::ContextError(CUstream stream) const {
  const CUresult result = InRelaxedContext(ordinal_, [&](const Driver& driver) {
    const CUresult capture = RequireNoCapture(driver, stream);
    return capture != CUDA_SUCCESS ? capture : driver.cuStreamQuery(stream);
  });
  const bool harmless = result == CUDA_ERROR_NOT_READY ||
                        result == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED ||
                        result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  return harmless ? CUDA_SUCCESS : result;
}

absl::Status Device::Wait(absl::FunctionRef<bool()> ready, CUstream stream,
                          absl::Duration patience) {
  const auto start = std::chrono::steady_clock::now();
  absl::Duration next_check = std::min(kContextCheckPeriod, patience);
  while (!ready()) {
    const absl::Duration waited =
        absl::FromChrono(std::chrono::steady_clock::now() - start);
    if (waited < next_check) continue;
    const CUresult error = ContextError(stream);
    // The answer may have landed just before the context died.
    if (ready()) break;
    if (error != CUDA_SUCCESS) {
      return absl::AbortedError(ToStatus(error).message());
    }
    if (waited >= patience) {
      return absl::DeadlineExceededError(absl::StrCat(
          "the device did not answer in ", absl::FormatDuration(patience)));
    }
    next_check = std::min(waited + kContextCheckPeriod, patience);
    std::this_thread::yield();
  }
  return absl::OkStatus();
}

}  // namespace nanhound::cuda
