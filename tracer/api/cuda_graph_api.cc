// CUDA graphs that the program captures itself. See api_support.h.
#include <exception>

#include "tracer/api/api_support.h"
#include "tracer/watch/captured_graph.h"
#include "tracer/watch/graph_recorder.h"

namespace nanhound {
namespace cuda_graph_api {

using GraphHandle = std::shared_ptr<CapturedGraph>;

// Call it just before the capture begins. The result is the caller's to free;
// null if the ops will not be logged, and then EndCapture() must not be called.
GraphHandle* BeginCapture(int gpu) {
  const std::shared_ptr<Session> session = ActiveSession();
  if (!session || session->tracer().IsPaused()) return nullptr;
  try {
    const c10::Device device = DeviceOf(gpu);
    auto graph = std::make_unique<GraphHandle>(std::make_shared<CapturedGraph>(
        device, session->tracer().RoomToKeep(device, /*at_each_step=*/true)));
    session->NoteCapture();
    ReplaceSession(std::make_shared<GraphRecorder>(session, *graph));
    session->tracer().Pause();
    return graph.release();
  } catch (const std::exception& error) {
    session->tracer().Fault(Gap::kFaultInTracer, error.what());
    return nullptr;
  }
}

void EndCapture() {
  WithSession([](Session& session) {
    if (std::shared_ptr<Session> paused = session.PausedForCapture()) {
      ReplaceSession(std::move(paused));
      session.tracer().Resume();
    }
  });
}

void Free(GraphHandle* graph) { delete graph; }

// See CapturedGraph for these. If the first returns false, skip the others.
bool BeginReplay(GraphHandle* graph) {
  const std::shared_ptr<Session> session = ActiveSession();
  if (!session || session->tracer().IsPaused()) return false;
  (*graph)->BeginReplay(*session);
  return true;
}

uint64_t CheckReplay(GraphHandle* graph) {
  const std::shared_ptr<Session> session = ActiveSession();
  return session ? (*graph)->CheckReplay(*session) : 0;
}

void EndReplay(GraphHandle* graph, bool reruns) {
  WithSession([&](Session& session) { (*graph)->EndReplay(session, reruns); });
}

constinit PythonMethod methods[] = {
    MayWait<BeginCapture>("begin_capture"),
    MayWait<EndCapture>("end_capture"),
    MayWait<Free>("free_captured_graph"),
    MayWait<BeginReplay>("begin_replay"),
    MayWait<CheckReplay>("check_replay"),
    MayWait<EndReplay>("end_replay"),
};

}  // namespace cuda_graph_api

absl::Span<PythonMethod> CudaGraphMethods() { return cuda_graph_api::methods; }

}  // namespace nanhound
