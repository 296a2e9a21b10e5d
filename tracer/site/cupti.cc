// WatchLaunches() and StopWatchingLaunches(). CUPTI and the driver are loaded
// at run time, so a missing one costs only the kernels' names.
#include "tracer/site/launch_log.h"

#ifdef NANHOUND_WITH_CUDA

#include <cupti.h>
#include <dlfcn.h>

#include <cstring>
#include <mutex>

#include "absl/strings/str_cat.h"
#include "tracer/site/thread_state.h"

namespace nanhound {
namespace {

constexpr size_t kMaxPointers = 512;

struct Cupti {
  std::mutex mutex;  // The callbacks never take it.
  void* library = nullptr;
  CUpti_SubscriberHandle subscriber = nullptr;
  bool stepped_aside = false;
  decltype(&cuFuncGetParamInfo) function_parameter = nullptr;
  decltype(&cuKernelGetParamInfo) kernel_parameter = nullptr;
};

Cupti& TheCupti() {
  static Cupti& cupti = *new Cupti;
  return cupti;
}

#define NANHOUND_SYMBOL(library, name) \
  reinterpret_cast<decltype(&(name))>(dlsym(library, #name))

// The runtime launches by a CUkernel in place of the CUfunction.
bool ParameterSize(CUfunction function, size_t index, size_t* size) {
  const Cupti& cupti = TheCupti();
  size_t offset = 0;
  return (cupti.function_parameter != nullptr &&
          cupti.function_parameter(function, index, &offset, size) ==
              CUDA_SUCCESS) ||
         (cupti.kernel_parameter != nullptr &&
          cupti.kernel_parameter(reinterpret_cast<CUkernel>(function), index,
                                 &offset, size) == CUDA_SUCCESS);
}

void AddForeign(const char* symbol, CUfunction function, void** parameters) {
  ForeignLaunch launch{.sequence = NextSequenceNumber(),
                       .context = CaptureContext(nullptr)};
  size_t size = 0;
  for (size_t i = 0; parameters && ParameterSize(function, i, &size); ++i) {
    for (size_t at = 0; at + sizeof(int64_t) <= size; at += sizeof(int64_t)) {
      int64_t word = 0;
      std::memcpy(&word, static_cast<char*>(parameters[i]) + at, sizeof(word));
      if (word >> 32 > 0 && word >> 48 == 0 &&
          launch.pointers.size() < kMaxPointers) {
        launch.pointers.push_back(word);
      }
    }
  }
  LaunchLog::Get().AddForeign(std::move(launch), symbol);
}

void CUPTIAPI OnLaunch(void*, CUpti_CallbackDomain, CUpti_CallbackId id,
                       const void* raw) {
  const auto& data = *static_cast<const CUpti_CallbackData*>(raw);
  const ThreadState& thread = ThisThread();
  if (data.callbackSite != CUPTI_API_ENTER || thread.in_tracer ||
      thread.running_op == kUnloggedOp || data.symbolName == nullptr) {
    return;
  }
  try {
    if (thread.running_op != 0) {
      LaunchLog::Get().AddForOp(thread.running_op, data.symbolName);
    } else if (id == CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel ||
               id == CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel_ptsz) {
      const auto& call =
          *static_cast<const cuLaunchKernel_params*>(data.functionParams);
      AddForeign(data.symbolName, call.f, call.kernelParams);
    } else {
      const auto& call =
          *static_cast<const cuLaunchKernelEx_params*>(data.functionParams);
      AddForeign(data.symbolName, call.f, call.kernelParams);
    }
  } catch (const std::exception&) {
    // Only this launch's name is lost.
  }
}

}  // namespace

absl::Status WatchLaunches() {
  Cupti& cupti = TheCupti();
  const std::lock_guard lock(cupti.mutex);
  if (cupti.subscriber != nullptr) return absl::OkStatus();
  if (cupti.stepped_aside) {
    return absl::UnavailableError("CUPTI was left to torch.profiler");
  }
  const std::string name = absl::StrCat("libcupti.so.", CUDA_VERSION / 1000);
  cupti.library = dlopen(name.c_str(), RTLD_NOW);
  if (cupti.library == nullptr) {
    return absl::NotFoundError(absl::StrCat(name, " was not found"));
  }
  if (void* driver = dlopen("libcuda.so.1", RTLD_NOW)) {
    cupti.function_parameter = NANHOUND_SYMBOL(driver, cuFuncGetParamInfo);
    cupti.kernel_parameter = NANHOUND_SYMBOL(driver, cuKernelGetParamInfo);
  }
  const auto subscribe = NANHOUND_SYMBOL(cupti.library, cuptiSubscribe);
  const auto enable = NANHOUND_SYMBOL(cupti.library, cuptiEnableCallback);
  if (subscribe == nullptr || enable == nullptr ||
      subscribe(&cupti.subscriber, OnLaunch, nullptr) != CUPTI_SUCCESS) {
    cupti.subscriber = nullptr;
    return absl::UnavailableError(
        "CUPTI refused the subscription; is a profiler attached?");
  }
  for (const CUpti_CallbackId id :
       {CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel,
        CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel_ptsz,
        CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx,
        CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx_ptsz}) {
    enable(1, cupti.subscriber, CUPTI_CB_DOMAIN_DRIVER_API, id);
  }
  return absl::OkStatus();
}

bool StopWatchingLaunches() {
  Cupti& cupti = TheCupti();
  const std::lock_guard lock(cupti.mutex);
  cupti.stepped_aside = true;
  if (cupti.subscriber == nullptr) return false;
  NANHOUND_SYMBOL(cupti.library, cuptiUnsubscribe)(cupti.subscriber);
  cupti.subscriber = nullptr;
  return true;
}

}  // namespace nanhound

#else

namespace nanhound {

absl::Status WatchLaunches() {
  return absl::UnimplementedError("nanhound was built without CUDA");
}

bool StopWatchingLaunches() { return false; }

}  // namespace nanhound

#endif
