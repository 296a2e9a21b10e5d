#include "kernels/cuda_device.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <thread>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "kernels/cuda_params.h"

namespace nanhound::cuda {
namespace {

constexpr absl::Duration kContextCheckPeriod = absl::Milliseconds(1);

absl::Status ToStatus(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return absl::OkStatus();
    case cudaErrorMemoryAllocation:
      return absl::ResourceExhaustedError(cudaGetErrorString(error));
    case cudaErrorStreamCaptureUnsupported:
    case cudaErrorStreamCaptureImplicit:
      return absl::FailedPreconditionError("a graph is being captured");
    default:
      return absl::AbortedError(cudaGetErrorString(error));
  }
}

// The driver and the runtime number their errors alike.
cudaError_t FromDriver(CUresult result) {
  return static_cast<cudaError_t>(result);
}

// Clears an error that arose in its scope, unless the host had one waiting.
class LastErrorGuard {
 public:
  LastErrorGuard() : was_clear_(cudaPeekAtLastError() == cudaSuccess) {}
  ~LastErrorGuard() {
    if (was_clear_) cudaGetLastError();
  }

 private:
  bool was_clear_;
};

// Otherwise an allocation or a query would abort a capture on any stream.
class RelaxedCaptureGuard {
 public:
  RelaxedCaptureGuard() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCaptureGuard() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// Not linking the driver lets the library load on a machine with none.
template <typename Function>
bool FindInDriver(const char* name, Function& function) {
  constexpr unsigned kInterfaceVersion = 12000;
  void* address = nullptr;
  cudaDriverEntryPointQueryResult result = {};
  const cudaError_t error = cudaGetDriverEntryPointByVersion(
      name, &address, kInterfaceVersion, cudaEnableDefault, &result);
  function = reinterpret_cast<Function>(address);
  return error == cudaSuccess && address != nullptr;
}

cudaError_t RequireNoCapture(cudaStream_t stream) {
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  const cudaError_t error = cudaStreamIsCapturing(stream, &capture);
  if (error != cudaSuccess) return error;
  return capture == cudaStreamCaptureStatusNone
             ? cudaSuccess
             : cudaErrorStreamCaptureUnsupported;
}

// On a stream of its own, so as not to wait for the host's work.
cudaError_t ZeroNow(void* memory, size_t bytes) {
  cudaStream_t stream = nullptr;
  cudaError_t error = cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  if (error != cudaSuccess) return error;
  error = cudaMemsetAsync(memory, 0, bytes, stream);
  if (error == cudaSuccess) error = cudaStreamSynchronize(stream);
  cudaStreamDestroy(stream);
  return error;
}

void Free(const Device::Memory& memory) {
  if (memory.device != nullptr) cudaFree(memory.device);
  if (memory.pinned != nullptr) cudaFreeHost(memory.pinned);
}

}  // namespace

template <typename Body>
cudaError_t Device::InContext(const Body& body) {
  const cudaError_t pushed = FromDriver(push_context_(context_));
  if (pushed != cudaSuccess) return pushed;
  const cudaError_t error = [&] {
    const LastErrorGuard guard;
    return body();
  }();
  CUcontext popped = nullptr;
  pop_context_(&popped);
  return error;
}

absl::StatusOr<std::unique_ptr<Device>> Device::Open(int ordinal) {
  const LastErrorGuard guard;
  const auto unavailable = [&](absl::string_view reason) {
    return absl::UnavailableError(
        absl::StrCat("cannot use CUDA device ", ordinal, ": ", reason));
  };
  int count = 0;
  cudaError_t error = cudaGetDeviceCount(&count);
  if (error != cudaSuccess) return unavailable(cudaGetErrorString(error));
  if (ordinal < 0 || ordinal >= count) return unavailable("there is none");

  auto device = absl::WrapUnique(new Device());
  decltype(&cuDeviceGet) get_device = nullptr;
  decltype(&cuDevicePrimaryCtxRetain) retain_context = nullptr;
  if (!FindInDriver("cuDeviceGet", get_device) ||
      !FindInDriver("cuDevicePrimaryCtxRetain", retain_context) ||
      !FindInDriver("cuCtxPushCurrent", device->push_context_) ||
      !FindInDriver("cuCtxPopCurrent", device->pop_context_)) {
    return unavailable("the driver is too old");
  }
  CUdevice handle = 0;
  error = FromDriver(get_device(&handle, ordinal));
  if (error == cudaSuccess) {
    // Like the runtime, this holds the primary context until the process ends.
    error = FromDriver(retain_context(&device->context_, handle));
  }
  if (error == cudaSuccess) {
    error = cudaDeviceGetAttribute(&device->multiprocessors_,
                                   cudaDevAttrMultiProcessorCount, ordinal);
  }
  if (error != cudaSuccess) return unavailable(cudaGetErrorString(error));
  return device;
}

Device::~Device() {
  if (memory_.empty()) return;
  InContext([&] {
    const RelaxedCaptureGuard guard;
    for (const Memory& memory : memory_) Free(memory);
    return cudaSuccess;
  });
}

absl::StatusOr<Device::Memory> Device::Allocate(size_t pinned_bytes,
                                                size_t device_bytes) {
  Memory memory;
  const cudaError_t error = InContext([&] {
    const RelaxedCaptureGuard guard;
    cudaError_t error = cudaMalloc(&memory.device, device_bytes);
    if (error != cudaSuccess) return error;
    error = ZeroNow(memory.device, device_bytes);
    if (error == cudaSuccess) {
      error = cudaHostAlloc(&memory.pinned, pinned_bytes,
                            cudaHostAllocMapped | cudaHostAllocPortable);
    }
    if (error != cudaSuccess) cudaFree(memory.device);
    return error;
  });
  if (error != cudaSuccess) return ToStatus(error);
  std::memset(memory.pinned, 0, pinned_bytes);
  memory_.push_back(memory);
  return memory;
}

absl::StatusOr<uint32_t> Device::ResidentBlocks(const void* kernel) {
  int blocks = 0;
  const cudaError_t error = InContext([&] {
    const RelaxedCaptureGuard guard;
    cudaFuncAttributes attributes = {};
    const cudaError_t loaded = cudaFuncGetAttributes(&attributes, kernel);
    if (loaded != cudaSuccess) return loaded;
    return cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel,
                                                         kThreads, 0);
  });
  if (error != cudaSuccess) return ToStatus(error);
  return std::max(blocks * multiprocessors_, 1);
}

absl::Status Device::Launch(const void* kernel, uint32_t blocks, void* params,
                            cudaStream_t stream) {
  return ToStatus(InContext([&] {
    const cudaError_t error = RequireNoCapture(stream);
    if (error != cudaSuccess) return error;
    return cudaLaunchKernel(kernel, dim3(blocks), dim3(kThreads), &params, 0,
                            stream);
  }));
}

cudaError_t Device::ContextError(cudaStream_t stream) {
  const cudaError_t error = InContext([&] {
    const RelaxedCaptureGuard guard;
    const cudaError_t capture = RequireNoCapture(stream);
    return capture != cudaSuccess ? capture : cudaStreamQuery(stream);
  });
  const bool harmless = error == cudaErrorNotReady ||
                        error == cudaErrorStreamCaptureUnsupported ||
                        error == cudaErrorStreamCaptureImplicit;
  return harmless ? cudaSuccess : error;
}

absl::Status Device::Wait(absl::FunctionRef<bool()> ready, cudaStream_t stream,
                          absl::Duration patience) {
  const auto start = std::chrono::steady_clock::now();
  absl::Duration next_check = std::min(kContextCheckPeriod, patience);
  while (!ready()) {
    const absl::Duration waited =
        absl::FromChrono(std::chrono::steady_clock::now() - start);
    if (waited < next_check) continue;
    const cudaError_t error = ContextError(stream);
    // The answer may have landed just before the context died.
    if (ready()) break;
    if (error != cudaSuccess) {
      return absl::AbortedError(cudaGetErrorString(error));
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
