#include "tracer/hook/redispatch.h"

#include <ATen/Parallel.h>

namespace nanhound {

std::shared_ptr<Tracer> TracerFor(c10::DispatchKeySet keys) {
  // A kernel's worker threads make inner calls too. Ops on meta tensors only
  // work out shapes, as while torch.compile traces a function.
  if (at::in_parallel_region() ||
      keys.has_backend(c10::BackendComponent::MetaBit)) {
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
