// The kernels of torch.compile run outside the dispatcher, so the Python
// package reports each call of a compiled graph, as one call of the op
// kGraphOp. The step log takes it like any other op.
//
// The tracer gets no such op. If the graph's results are finite, it only
// forgets what the graph overwrote. If not, the package *opens* the call: it
// runs the graph's nodes one by one on the same inputs, as ops that the hook
// traces, and then links each result to the program's.
//
// All act on the calling thread, and none throws.
#ifndef NANHOUND_TRACER_HOOK_COMPILED_GRAPHS_H_
#define NANHOUND_TRACER_HOOK_COMPILED_GRAPHS_H_

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "tracer/session.h"

namespace nanhound {

struct GraphArguments {
  absl::Span<const at::Tensor> written;
  absl::Span<const at::Tensor> read;
  int64_t call = 0;  // The package's number for the graph and its other inputs.
  c10::Device device = c10::kCPU;
  bool is_backward = false;
  bool in_cuda_graph = false;
  bool random = false;
  bool makes_graph = false;  // Autograd has a backward graph for it.
  bool op_by_op = false;     // Its nodes will run in place of its kernels.
};

// Unless it gives kUnseen, the thread's ops are hidden until LeaveGraph().
GraphMode EnterGraph(Session& session, const GraphArguments& arguments);
void LeaveGraph();

struct GraphNode {
  // A line for each, innermost first: the file, line and function, between
  // tabs.
  absl::string_view frames;
  // Below the module that the graph was called in. With no type, it is that
  // one.
  absl::string_view module;
  absl::string_view module_type;
  absl::string_view compiled_op;  // See pb::Site.
  bool in_optimizer = false;
};

// The thread's ops are that node's, and visible, until LeaveNode().
void EnterNode(const GraphNode& node);
void LeaveNode();

// Has the tape take `programs` for a copy of `opened`, though nothing is
// copied.
void LinkResult(Tracer& tracer, const at::Tensor& programs,
                const at::Tensor& opened);

// For a non-finite result that the nodes did not give. The tape takes it for
// that of one op on `inputs`, so a finding saves those.
void LinkResultToKernels(Tracer& tracer, const at::Tensor& programs,
                         absl::Span<const at::Tensor> inputs,
                         pb::CompiledGraph graph);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_HOOK_COMPILED_GRAPHS_H_
