// The *_api.cc files hold the functions that the Python package and the
// preloaded library call, beside the public ones. Text that is returned lasts
// until the thread's next call. All are thread-safe. This is what they share.
#ifndef NANHOUND_TRACER_API_API_SUPPORT_H_
#define NANHOUND_TRACER_API_API_SUPPORT_H_

#include <google/protobuf/util/json_util.h>

#include <string>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "tracer/api/python_methods.h"
#include "tracer/hook/active_session.h"
#include "tracer/hook/borrowed_values.h"
#include "tracer/include/nanhound/nanhound.h"
#include "tracer/tape/tensor_facts.h"
#include "tracer/tracer.h"

namespace nanhound {

inline const char* Lend(std::string text) {
  thread_local std::string lent;
  lent = std::move(text);
  return lent.c_str();
}

inline absl::Status FromJson(const char* json,
                             google::protobuf::Message* message) {
  const auto status =
      google::protobuf::util::JsonStringToMessage(json, message);
  return status.ok() ? absl::OkStatus()
                     : absl::InvalidArgumentError(status.ToString());
}

template <typename Action>
void WithSession(Action&& action) {
  if (const std::shared_ptr<Session> session = ActiveSession())
    action(*session);
}

template <typename Action>
void WithTracer(Action&& action) {
  WithSession([&](Session& session) { action(session.tracer()); });
}

// `gpu` is -1 for the host.
inline c10::Device DeviceOf(int gpu) {
  return gpu < 0 ? c10::Device(c10::kCPU) : c10::Device(c10::kCUDA, gpu);
}

// How often this thread has called each outermost module.
inline absl::flat_hash_map<uint32_t, uint32_t>& CallsByModule() {
  thread_local absl::flat_hash_map<uint32_t, uint32_t> calls;
  return calls;
}

}  // namespace nanhound

#endif  // NANHOUND_TRACER_API_API_SUPPORT_H_
