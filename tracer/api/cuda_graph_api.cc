// CUDA graphs that the program captures itself. See api_support.h.
#include <exception>

#include "tracer/api/api_support.h"
#include "tracer/watch/captured_graph.h"
#include "tracer/watch/graph_recorder.h"

namespace nanhound {
namespace {

using GraphHandle = std::shared_ptr<CapturedGraph>;

}  // namespace

// Call it just before the capture begins. The result
// is the caller's to free; null if the ops will not be logged, and then
// nanhound_end_capture() must not be called.
NANHOUND_API GraphHandle* nanhound_begin_capture(int gpu) {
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

NANHOUND_API void nanhound_end_capture() {
  WithSession([](Session& session) {
    if (std::shared_ptr<Session> paused = session.PausedForCapture()) {
      ReplaceSession(std::move(paused));
      session.tracer().Resume();
    }
  });
}

NANHOUND_API void nanhound_free_captured_graph(GraphHandle* graph) {
  delete graph;
}

// See CapturedGraph for these. If the first returns 0, skip the others.
NANHOUND_API int nanhound_begin_replay(GraphHandle* graph) {
  const std::shared_ptr<Session> session = ActiveSession();
  if (!session || session->tracer().IsPaused()) return 0;
  (*graph)->BeginReplay(*session);
  return 1;
}

NANHOUND_API uint64_t nanhound_check_replay(GraphHandle* graph) {
  const std::shared_ptr<Session> session = ActiveSession();
  return session ? (*graph)->CheckReplay(*session) : 0;
}

NANHOUND_API void nanhound_end_replay(GraphHandle* graph, int reruns) {
  WithSession(
      [&](Session& session) { (*graph)->EndReplay(session, reruns != 0); });
}

}  // namespace nanhound
