// Calls of compiled graphs and of Triton kernels. See api_support.h.
#include "tracer/api/api_support.h"
#include "tracer/hook/compiled_graphs.h"
#include "tracer/hook/triton_launch.h"

namespace nanhound {

// See hook/compiled_graphs.h for these. `tensors` has the written ones first.
// It returns a GraphMode.
NANHOUND_API int nanhound_enter_graph(void* const* tensors, int64_t written,
                                      int64_t read, int64_t call, int gpu,
                                      int is_backward, int in_cuda_graph,
                                      int random, int makes_graph,
                                      int op_by_op) {
  GraphMode mode = GraphMode::kUnseen;
  WithSession([&](Session& session) {
    mode = EnterGraph(session,
                      {BorrowedTensors(tensors, written).all(),
                       BorrowedTensors(tensors + written, read).all(), call,
                       DeviceOf(gpu), is_backward != 0, in_cuda_graph != 0,
                       random != 0, makes_graph != 0, op_by_op != 0});
  });
  return static_cast<int>(mode);
}

NANHOUND_API void nanhound_leave_graph() { LeaveGraph(); }

NANHOUND_API void nanhound_log_graph_results(void* const* tensors,
                                             int64_t count) {
  WithSession([&](Session& session) {
    session.EndGraph(BorrowedTensors(tensors, count).all());
  });
}

NANHOUND_API uint64_t nanhound_signature_of(void* const* tensors,
                                            int64_t count) {
  uint64_t signature = 0;
  WithTracer([&](Tracer& tracer) {
    signature = tracer.SignatureOf(BorrowedTensors(tensors, count).all());
  });
  return signature;
}

// `before` may be null.
NANHOUND_API void nanhound_note_graph_write(void* tensor, void* before) {
  WithTracer([&](Tracer& tracer) {
    tracer.NoteGraphWrite(TensorFromHandle(tensor), TensorOrNone(before));
  });
}

NANHOUND_API void nanhound_enter_node(const char* frames, const char* module,
                                      const char* module_type,
                                      const char* compiled_op,
                                      int in_optimizer) {
  EnterNode({frames, module, module_type, compiled_op, in_optimizer != 0});
}

NANHOUND_API void nanhound_leave_node() { LeaveNode(); }

NANHOUND_API void nanhound_link_result(void* programs, void* opened) {
  WithTracer([&](Tracer& tracer) {
    LinkResult(tracer, TensorFromHandle(programs), TensorFromHandle(opened));
  });
}

// `graph` is a pb::CompiledGraph, as JSON.
NANHOUND_API void nanhound_link_result_to_kernels(void* programs,
                                                  void* const* inputs,
                                                  int64_t count,
                                                  const char* graph) {
  pb::CompiledGraph message;
  if (!FromJson(graph, &message).ok()) message.Clear();
  WithTracer([&](Tracer& tracer) {
    LinkResultToKernels(tracer, TensorFromHandle(programs),
                        BorrowedTensors(inputs, count).all(),
                        std::move(message));
  });
}

NANHOUND_API void nanhound_note_kernel_error(void* result, const char* kernel,
                                             double error) {
  WithSession([&](Session& session) {
    session.NoteKernelError(TensorFromHandle(result), kernel, error);
  });
}

// See TritonLaunch. `tensors` has the written ones first. Unless the result is
// null, give it to nanhound_end_launch().
NANHOUND_API TritonLaunch* nanhound_begin_launch(const char* op,
                                                 void* const* tensors,
                                                 int64_t written, int64_t read,
                                                 int64_t call) {
  return TritonLaunch::Begin(op, BorrowedTensors(tensors, written).all(),
                             BorrowedTensors(tensors + written, read).all(),
                             call)
      .release();
}

NANHOUND_API void nanhound_end_launch(TritonLaunch* launch, int has_run) {
  if (has_run != 0) launch->End();
  delete launch;
}

}  // namespace nanhound
