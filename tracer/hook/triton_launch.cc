#include "tracer/hook/triton_launch.h"

#include <exception>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/memory/memory.h"
#include "tracer/base/op_cache.h"
#include "tracer/hook/redispatch.h"
#include "tracer/tape/tensor_facts.h"

namespace nanhound {

std::unique_ptr<TritonLaunch> TritonLaunch::Begin(
    const char* op, absl::Span<const at::Tensor> written,
    absl::Span<const at::Tensor> read, int64_t call) {
  ThreadState& thread = ThisThread();
  const std::shared_ptr<Session> session =
      IsInnerCall(thread) ? nullptr : SessionFor({}, thread);
  if (!session || !absl::c_all_of(written, IsPlain) ||
      !absl::c_all_of(read, IsPlain)) {
    return nullptr;
  }
  try {
    auto launch = absl::WrapUnique(new TritonLaunch(session));
    launch->arguments_.Add(written);
    launch->arguments_.Add(read);
    launch->arguments_.Add(call);
    TracedCall& traced = launch->call_;
    traced = {.context = CaptureContext(&TraitsByName(op)),
              .arguments = launch->arguments_.all(),
              .activity = thread.activity};
    session->tracer().CountOps(1);
    session->Begin(traced);
    launch->running_.emplace(&thread,
                             traced.op ? traced.op->sequence : kUnloggedOp);
    return launch;
  } catch (const std::exception& error) {
    session->tracer().Fault(Gap::kFaultInTracer, error.what());
    return nullptr;
  }
}

void TritonLaunch::End() {
  running_.reset();
  session_->End(call_, {});
}

TritonLaunch::~TritonLaunch() { session_->tracer().Discard(call_); }

}  // namespace nanhound
