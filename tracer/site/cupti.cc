// WatchLaunches() and StopWatchingLaunches(). The CUPTI is the one that torch
// has loaded, of any version, and a missing one costs only the kernels' names.
//
// CUPTI calls OnLaunch() on the launching thread, inside the driver's entry
// point. Its data is valid only during that call. Its headers do not say which
// locks are held meanwhile. OnLaunch() takes TableMutex(), and for a launch
// outside any op it first takes the GIL, to read the stack. So do not
// unsubscribe with the GIL held.
#include "tracer/site/launch_log.h"

#ifdef NANHOUND_WITH_CUDA

#include <cupti.h>
#include <dlfcn.h>

#include <exception>
#include <utility>

#include "absl/strings/match.h"
#include "tracer/base/loaded_torch.h"
#include "tracer/base/locks.h"
#include "tracer/site/thread_state.h"

namespace nanhound {
namespace {

// Every entry point of the driver that launches kernels. The runtime's go
// through these.
constexpr CUpti_CallbackId kEntryPoints[] = {
    CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel,
    CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel_ptsz,
    CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx,
    CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx_ptsz,
    CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel,
    CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel_ptsz,
    CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernelMultiDevice,
    CUPTI_DRIVER_TRACE_CBID_cuLaunch, CUPTI_DRIVER_TRACE_CBID_cuLaunchGrid,
    CUPTI_DRIVER_TRACE_CBID_cuLaunchGridAsync,
    CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch,
    CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch_ptsz,
    // torch may bring CUPTI 13.2 to a build whose headers lack these. An older
    // CUPTI refuses them.
    819,  // cuGraphLaunchWithArguments
    828,  // cuSubgridScheduleLaunch
    829,  // cuSubgridScheduleLaunch_ptsz
};

// cuFuncGetParamInfo and cuKernelGetParamInfo, which came with CUDA 12.4.
template <typename Handle>
using ParameterInfo = CUresult(Handle, size_t index, size_t* offset,
                               size_t* size);

struct Cupti {
  // CUPTI requires that calls to enable callbacks do not overlap.
  PlainMutex mutex;
  void* library ABSL_GUARDED_BY(mutex) = nullptr;
  CUpti_SubscriberHandle subscriber ABSL_GUARDED_BY(mutex) = nullptr;
  bool stepped_aside ABSL_GUARDED_BY(mutex) = false;
  // Set before the first callback, which reads them with no lock.
  ParameterInfo<CUfunction>* function_parameter = nullptr;
  ParameterInfo<CUkernel>* kernel_parameter = nullptr;
};

Cupti& TheCupti() {
  static Cupti& cupti = *new Cupti;
  return cupti;
}

#define NANHOUND_SYMBOL(library, name) SymbolIn<decltype(name)>(library, #name)

// False past the last parameter. The runtime launches by a CUkernel in place of
// the CUfunction.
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

// `extra` is a list of keys and values, which give all parameters as one
// buffer.
void ReadExtra(void** extra, ForeignLaunch* launch) {
  const void* buffer = nullptr;
  const size_t* size = nullptr;
  for (; extra[0] != nullptr; extra += 2) {
    const auto key = reinterpret_cast<uintptr_t>(extra[0]);
    if (key == CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT) {
      buffer = extra[1];
    } else if (key == CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT) {
      size = static_cast<const size_t*>(extra[1]);
    } else {
      launch->has_unread_parameters = true;
      return;
    }
  }
  if (size != nullptr) {
    launch->AddParameter(buffer, *size);
  } else if (buffer != nullptr) {
    launch->has_unread_parameters = true;
  }
}

void ReadParameters(CUfunction function, void** parameters, void** extra,
                    ForeignLaunch* launch) {
  if (extra != nullptr) ReadExtra(extra, launch);
  if (parameters == nullptr) return;
  size_t count = 0;
  for (size_t size = 0; ParameterSize(function, count, &size); ++count) {
    launch->AddParameter(parameters[count], size);
  }
  // A kernel with no parameters looks like one that the driver cannot describe.
  if (count == 0) launch->has_unread_parameters = true;
}

template <typename Call>
void ReadCall(const void* raw, ForeignLaunch* launch) {
  const Call& call = *static_cast<const Call*>(raw);
  void** extra = nullptr;
  if constexpr (requires { call.extra; }) extra = call.extra;
  ReadParameters(call.f, call.kernelParams, extra, launch);
}

void ReadLaunch(CUpti_CallbackId id, const void* raw, ForeignLaunch* launch) {
  switch (id) {
    case CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel:
      return ReadCall<cuLaunchKernel_params>(raw, launch);
    case CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel_ptsz:
      return ReadCall<cuLaunchKernel_ptsz_params>(raw, launch);
    case CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx:
      return ReadCall<cuLaunchKernelEx_params>(raw, launch);
    case CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx_ptsz:
      return ReadCall<cuLaunchKernelEx_ptsz_params>(raw, launch);
    case CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel:
      return ReadCall<cuLaunchCooperativeKernel_params>(raw, launch);
    case CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel_ptsz:
      return ReadCall<cuLaunchCooperativeKernel_ptsz_params>(raw, launch);
    default:
      // A graph, a deprecated entry point, or one newer than this build.
      launch->has_unread_parameters = true;
  }
}

void CUPTIAPI OnLaunch(void*, CUpti_CallbackDomain, CUpti_CallbackId id,
                       const void* raw) {
  const auto& data = *static_cast<const CUpti_CallbackData*>(raw);
  const ThreadState& thread = ThisThread();
  if (data.callbackSite != CUPTI_API_ENTER || thread.in_tracer ||
      thread.running_op == kUnloggedOp) {
    return;
  }
  // A graph has no one kernel, so it goes by the name of its entry point.
  const bool is_graph = absl::StartsWith(data.functionName, "cuGraph");
  const char* name = is_graph || data.symbolName == nullptr ? data.functionName
                                                            : data.symbolName;
  try {
    if (thread.running_op != 0) {
      return LaunchLog::Get().AddForOp(thread.running_op, name);
    }
    ForeignLaunch launch{.sequence = NextSequenceNumber(),
                         .context = CaptureContext(nullptr)};
    ReadLaunch(id, data.functionParams, &launch);
    LaunchLog::Get().AddForeign(std::move(launch), name);
  } catch (const std::exception&) {
    LaunchLog::Get().ForgetForeign();
  }
}

void EnableCallbacks(Cupti& cupti, bool enabled)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(cupti.mutex) {
  const auto enable = NANHOUND_SYMBOL(cupti.library, cuptiEnableCallback);
  for (const CUpti_CallbackId id : kEntryPoints) {
    enable(enabled ? 1 : 0, cupti.subscriber, CUPTI_CB_DOMAIN_DRIVER_API, id);
  }
}

}  // namespace

absl::Status WatchLaunches() {
  Cupti& cupti = TheCupti();
  const Lock lock(cupti.mutex);
  if (cupti.subscriber != nullptr) {
    EnableCallbacks(cupti, true);
    return absl::OkStatus();
  }
  if (cupti.stepped_aside) {
    return absl::UnavailableError("CUPTI was left to torch.profiler");
  }
  cupti.library = LoadedLibrary("libtorch_cpu.so");
  const auto subscribe = NANHOUND_SYMBOL(cupti.library, cuptiSubscribe);
  if (subscribe == nullptr) {
    return absl::NotFoundError("this torch has no CUPTI");
  }
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  cupti.function_parameter =
      SymbolIn<ParameterInfo<CUfunction>>(driver, "cuFuncGetParamInfo");
  cupti.kernel_parameter =
      SymbolIn<ParameterInfo<CUkernel>>(driver, "cuKernelGetParamInfo");
  if (subscribe(&cupti.subscriber, OnLaunch, nullptr) != CUPTI_SUCCESS) {
    cupti.subscriber = nullptr;
    return absl::UnavailableError(
        "CUPTI refused the subscription; is a profiler attached?");
  }
  EnableCallbacks(cupti, true);
  return absl::OkStatus();
}

void PauseWatchingLaunches() {
  Cupti& cupti = TheCupti();
  const Lock lock(cupti.mutex);
  if (cupti.subscriber == nullptr) return;
  EnableCallbacks(cupti, false);
  LaunchLog::Get().ForgetForeign();
}

bool StopWatchingLaunches() {
  Cupti& cupti = TheCupti();
  const Lock lock(cupti.mutex);
  cupti.stepped_aside = true;
  if (cupti.subscriber == nullptr) return false;
  NANHOUND_SYMBOL(cupti.library, cuptiUnsubscribe)(cupti.subscriber);
  cupti.subscriber = nullptr;
  LaunchLog::Get().ForgetForeign();
  return true;
}

}  // namespace nanhound

#else

namespace nanhound {

absl::Status WatchLaunches() {
  return absl::UnimplementedError("nanhound was built without CUDA");
}

void PauseWatchingLaunches() {}
bool StopWatchingLaunches() { return false; }

}  // namespace nanhound

#endif
