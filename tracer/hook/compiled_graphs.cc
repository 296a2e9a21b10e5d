#include "tracer/hook/compiled_graphs.h"

#include <exception>
#include <memory>
#include <string>
#include <tuple>
#include <utility>

#include "absl/hash/hash.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "proto/base/text.h"
#include "tracer/base/op_cache.h"
#include "tracer/hook/borrowed_values.h"
#include "tracer/ops/rng_state.h"
#include "tracer/site/site_table.h"
#include "tracer/site/thread_state.h"
#include "tracer/tracer.h"

namespace nanhound {
namespace {

bool IsCompilers(const pb::Frame& frame) {
  return absl::StrContains(frame.file(), "/torch/_inductor/") ||
         absl::StrContains(frame.file(), "/torch/_functorch/") ||
         absl::StrContains(frame.file(), "/torch/_dynamo/") ||
         absl::StrContains(frame.file(), "/torch/autograd/function.py");
}

// The frames of the call's stack, inside which come the node's own.
uint32_t StackOf(absl::string_view node_frames, uint32_t outer) {
  SiteTable& table = SiteTable::Get();
  const uint64_t key = absl::HashOf(node_frames, outer);
  if (const uint32_t id = table.FindStack(key)) return id;
  std::vector<SiteTable::NewFrame> frames;
  const auto add = [&](const pb::Frame& frame) {
    frames.push_back(
        {absl::HashOf(frame.file(), frame.line(), frame.function()), frame});
  };
  for (const absl::string_view line :
       absl::StrSplit(node_frames, '\n', absl::SkipEmpty())) {
    const std::vector<absl::string_view> fields = absl::StrSplit(line, '\t');
    int number = 0;
    if (fields.size() != 3 || !absl::SimpleAtoi(fields[1], &number)) continue;
    pb::Frame frame;
    frame.set_file(ValidUtf8(fields[0]));
    frame.set_line(number);
    frame.set_function(ValidUtf8(fields[2]));
    add(frame);
  }
  for (const pb::Frame& frame : table.Frames(outer)) {
    if (!IsCompilers(frame)) add(frame);
  }
  return frames.empty() ? 0 : table.AddStack(key, frames).id;
}

OpContext ContextOf(const GraphNode& node, OpContext call) {
  SiteTable& table = SiteTable::Get();
  // A backward graph's modules are those of the forward call.
  const OpSite outer = call.phase == pb::BACKWARD && call.forward.op != nullptr
                           ? call.forward
                           : call.own;
  call.own = {.stack = StackOf(node.frames, outer.stack),
              .module = outer.module};
  if (!node.module_type.empty()) {
    const std::string prefix = table.Name(outer.module);
    const bool both = !prefix.empty() && !node.module.empty();
    call.own.module = table.InternName(
        absl::StrCat(prefix, both ? "." : "", node.module), node.module_type);
  }
  call.forward = {};
  call.node = 0;
  call.compiled_op = table.InternName(node.compiled_op);
  if (node.in_optimizer) call.phase = pb::OPTIMIZER;
  return call;
}

// What would have to stay alive, or be copied, for the call to be opened.
int64_t BytesToKeep(const GraphArguments& arguments) {
  int64_t bytes = 0;
  for (const at::Tensor& tensor : arguments.written) bytes += tensor.nbytes();
  // These free or overwrite all of their inputs but the weights.
  if (!arguments.is_backward && !arguments.in_cuda_graph) return bytes;
  for (const at::Tensor& tensor : arguments.read) {
    if (!(tensor.requires_grad() && tensor.is_leaf())) bytes += tensor.nbytes();
  }
  return bytes;
}

}  // namespace

GraphMode EnterGraph(Session& session, const GraphArguments& arguments) {
  ThreadState& thread = ThisThread();
  try {
    BorrowedValues values;
    values.Add(std::tie(arguments.written, arguments.read, arguments.call,
                        arguments.device));
    const Arguments stack = values.all();
    if (thread.in_watcher && thread.graph) {
      TracedCall call{thread.graph->context, stack};
      session.tracer().BeginGraph(call, {});
      return GraphMode::kRerun;
    }
    if (thread.running_op != 0 || thread.graph || session.tracer().IsPaused())
      return GraphMode::kUnseen;
    static const OpTraits& traits = TraitsByName(kGraphOp);
    TracedCall call{CaptureContext(&traits), stack, thread.activity};
    call.context.in_graph = arguments.makes_graph;
    thread.graph = {call.context};
    session.tracer().CountOps(1);
    if (arguments.op_by_op)
      return session.IsStepSaved() ? GraphMode::kSaved : GraphMode::kLogged;
    if (arguments.random) call.generator_state = GeneratorState(stack);
    return session.BeginGraph(
        call, {BytesToKeep(arguments), arguments.in_cuda_graph});
  } catch (const std::exception& error) {
    session.tracer().Fault(Gap::kFaultInTracer, error.what());
    LeaveGraph();
    return GraphMode::kUnseen;
  }
}

void LeaveGraph() {
  ThreadState& thread = ThisThread();
  // A rerun has entered it by itself.
  if (!thread.in_watcher) thread.graph.reset();
}

void EnterNode(const GraphNode& node) {
  if (std::optional<GraphCall>& graph = ThisThread().graph)
    graph->node = ContextOf(node, graph->context);
}

void LeaveNode() {
  if (std::optional<GraphCall>& graph = ThisThread().graph) graph->node.reset();
}

void LinkResult(Tracer& tracer, const at::Tensor& programs,
                const at::Tensor& opened) {
  static const OpTraits& copy = TraitsByName("aten::copy_");
  const Stack arguments = {programs, opened, false};
  TracedCall call{CaptureContext(&copy), arguments};
  call.may_copy = false;
  tracer.Begin(call);
  tracer.End(call, {programs});
}

void LinkResultToKernels(Tracer& tracer, const at::Tensor& programs,
                         absl::Span<const at::Tensor> inputs,
                         pb::CompiledGraph graph) {
  static const OpTraits& kernels = TraitsByName("nanhound::compiled_kernels");
  const Stack arguments = {at::TensorList(inputs.data(), inputs.size()),
                           programs};
  TracedCall call{CaptureContext(&kernels), arguments};
  call.may_copy = false;
  tracer.Begin(call);
  if (call.op) {
    call.op->compiled_graph =
        std::make_unique<pb::CompiledGraph>(std::move(graph));
  }
  tracer.End(call, {programs});
}

}  // namespace nanhound
