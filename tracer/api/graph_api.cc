// Calls of compiled graphs and of Triton kernels. See api_support.h.
#include "tracer/api/api_support.h"
#include "tracer/hook/compiled_graphs.h"
#include "tracer/hook/triton_launch.h"

namespace nanhound {
namespace graph_api {

// See hook/compiled_graphs.h for these.
GraphMode Enter(Tensors written, Tensors read, int64_t call, int gpu,
                bool is_backward, bool in_cuda_graph, bool random,
                bool makes_graph, bool op_by_op) {
  const std::shared_ptr<Session> session = ActiveSession();
  if (!session) return GraphMode::kUnseen;
  return EnterGraph(*session, {written, read, call, DeviceOf(gpu), is_backward,
                               in_cuda_graph, random, makes_graph, op_by_op});
}

void LogResults(Tensors results) {
  WithSession([&](Session& session) { session.EndGraph(results); });
}

uint64_t Signature(Tensors tensors) {
  const std::shared_ptr<Session> session = ActiveSession();
  return session ? session->tracer().SignatureOf(tensors) : 0;
}

void NoteWrite(const at::Tensor& tensor, const at::Tensor& before) {
  WithTracer([&](Tracer& tracer) { tracer.NoteGraphWrite(tensor, before); });
}

void BeginNode(const char* frames, const char* module, const char* module_type,
               const char* compiled_op, bool in_optimizer) {
  EnterNode({frames, module, module_type, compiled_op, in_optimizer});
}

void Link(const at::Tensor& programs, const at::Tensor& opened) {
  WithTracer([&](Tracer& tracer) { LinkResult(tracer, programs, opened); });
}

// `graph` is a pb::CompiledGraph, as JSON.
void LinkToKernels(const at::Tensor& programs, Tensors inputs,
                   const char* graph) {
  pb::CompiledGraph message;
  if (!FromJson(graph, &message).ok()) message.Clear();
  WithTracer([&](Tracer& tracer) {
    LinkResultToKernels(tracer, programs, inputs, std::move(message));
  });
}

void NoteKernelError(const at::Tensor& result, const char* kernel,
                     double error) {
  WithSession([&](Session& session) {
    session.NoteKernelError(result, kernel, error);
  });
}

// See TritonLaunch. Unless the result is null, give it to EndLaunch().
TritonLaunch* BeginLaunch(const char* op, Tensors written, Tensors read,
                          int64_t call) {
  return TritonLaunch::Begin(op, written, read, call).release();
}

void EndLaunch(TritonLaunch* launch, bool has_run) {
  if (has_run) launch->End();
  delete launch;
}

constinit PythonMethod methods[] = {
    MayWait<Enter>("enter_graph"),
    NeverWaits<LeaveGraph>("leave_graph"),
    MayWait<LogResults>("log_graph_results"),
    MayWait<Signature>("signature_of"),
    MayWait<NoteWrite>("note_graph_write"),
    MayWait<BeginNode>("enter_node"),
    NeverWaits<LeaveNode>("leave_node"),
    MayWait<Link>("link_result"),
    MayWait<LinkToKernels>("link_result_to_kernels"),
    MayWait<NoteKernelError>("note_kernel_error"),
    MayWait<BeginLaunch>("begin_launch"),
    MayWait<EndLaunch>("end_launch"),
};

}  // namespace graph_api

absl::Span<PythonMethod> GraphMethods() { return graph_api::methods; }

}  // namespace nanhound
