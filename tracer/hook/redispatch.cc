#include "tracer/hook/redispatch.h"

#include <ATen/Parallel.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

namespace nanhound {
namespace {

// The op only works out shapes, as while torch.compile traces a function.
bool IsShapeOnly(c10::DispatchKeySet keys) {
  return keys.has_backend(c10::BackendComponent::MetaBit) ||
         (keys.has(c10::DispatchKey::Python) &&
          c10::impl::TorchDispatchModeTLS::get_mode(
              c10::impl::TorchDispatchModeKey::FAKE));
}

}  // namespace

std::shared_ptr<Tracer> TracerFor(c10::DispatchKeySet keys,
                                  const ThreadState& thread) {
  if (thread.in_tracer || at::in_parallel_region() || IsShapeOnly(keys)) {
    return nullptr;
  }
  std::shared_ptr<Tracer> tracer = Tracer::Active();
  if (tracer && tracer->IsPaused()) return nullptr;
  return tracer;
}

std::string MessageOf(const std::exception& error) {
  const auto* known = dynamic_cast<const c10::Error*>(&error);
  return known ? known->what_without_backtrace() : error.what();
}

}  // namespace nanhound
