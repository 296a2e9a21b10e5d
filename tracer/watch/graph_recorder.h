// While a CUDA graph is captured, any launch or wait of nanhound's would end up
// in the graph or break it. So the tracer is paused, and this stands in for the
// session: it gives the ops to a CapturedGraph, and passes the rest on.
#ifndef NANHOUND_TRACER_WATCH_GRAPH_RECORDER_H_
#define NANHOUND_TRACER_WATCH_GRAPH_RECORDER_H_

#include <memory>
#include <string>
#include <utility>

#include "tracer/session.h"
#include "tracer/watch/captured_graph.h"

namespace nanhound {

// session.h has the contracts.
class GraphRecorder final : public Session {
 public:
  GraphRecorder(std::shared_ptr<Session> inner,
                std::shared_ptr<CapturedGraph> graph)
      : inner_(std::move(inner)), graph_(std::move(graph)) {}

  Tracer& tracer() override { return inner_->tracer(); }
  std::shared_ptr<Session> PausedForCapture() const override { return inner_; }
  void Begin(TracedCall& /*call*/) override {}
  void End(TracedCall& call, Arguments results) override {
    graph_->AddOp(tracer(), call, results);
  }
  void Fail(TracedCall& /*call*/, const std::string& /*message*/) override {}
  bool ReleaseForRetry(TracedCall& /*call*/) override { return false; }
  void NoteAllocation(const OpContext& context, Arguments results) override {
    graph_->AddAllocation(tracer(), context, results);
  }
  GraphMode BeginGraph(TracedCall& /*call*/, InputsToKeep /*kept*/) override {
    return GraphMode::kUnseen;
  }
  void Check(const OpContext& context, const at::Tensor& tensor, Role role,
             const at::Tensor& /*replaced*/) override {
    if (role.type == pb::Damage::LOSS || role.type == pb::Damage::MODULE_OUTPUT)
      graph_->AddCheck(tracer(), context, tensor, role);
  }
  void SetRole(const at::Tensor& tensor, Role role) override {
    tracer().SetRole(tensor, role);
  }
  bool BeforeUpdate(Update& /*update*/) override { return false; }
  void AfterUpdate(absl::Span<const at::Tensor> /*parameters*/) override {}
  void EndStep() override {}
  void LetGo(const c10::Storage& /*storage*/, bool /*for_good*/) override {}
  void ReleaseMemory() override {}
  void NoteUnseenCode(const std::string& what) override {
    inner_->NoteUnseenCode(what);
  }
  void BecomeWorker() override { inner_->BecomeWorker(); }
  void ReportException(ProgramError error) override {
    inner_->ReportException(std::move(error));
  }
  void EndTest(bool failed) override { inner_->EndTest(failed); }
  bool Finish() override { return inner_->Finish(); }

 private:
  const std::shared_ptr<Session> inner_;
  const std::shared_ptr<CapturedGraph> graph_;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_WATCH_GRAPH_RECORDER_H_
