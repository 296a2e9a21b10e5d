#include "tracer/site/thread_state.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <atomic>
#include <vector>

#include "tracer/base/locks.h"
#include "tracer/site/site_table.h"
#include "tracer/site/stack_capture.h"

// ATen/autocast_mode.h would bring in every operator's header.
namespace at::autocast {
TORCH_API int increment_nesting();
TORCH_API int decrement_nesting();
}  // namespace at::autocast

namespace nanhound {
namespace {

// A backward op has no Python stack, so it is reported at the line of the
// forward op that made its autograd node. This remembers those of recent nodes,
// by the number that their thread gave them.
class NodeSites {
 public:
  void Put(uint64_t thread, uint64_t node, const OpSite& site) {
    const Lock lock(TableMutex());
    const uint64_t key = Key(thread, node);
    slots_[key % kSlots] = {key, site};
  }

  OpSite Find(uint64_t thread, uint64_t node) {
    const Lock lock(TableMutex());
    const uint64_t key = Key(thread, node);
    const Slot& slot = slots_[key % kSlots];
    return slot.key == key ? slot.site : OpSite();
  }

 private:
  static constexpr uint64_t kSlots = 1 << 18;
  struct Slot {
    uint64_t key = 0;
    OpSite site;
  };

  static uint64_t Key(uint64_t thread, uint64_t node) {
    return thread * 0x9e3779b97f4a7c15 + node;
  }

  std::vector<Slot> slots_ ABSL_GUARDED_BY(TableMutex()){kSlots};
};

NodeSites& Nodes() {
  static NodeSites& nodes = *new NodeSites;
  return nodes;
}

std::atomic<uint32_t> backward_call = 0;

// Autograd makes an op's node just before it redispatches to the hook.
bool JustMadeNode(ThreadState& thread) {
  const uint64_t nodes = at::sequence_number::peek();
  return std::exchange(thread.nodes_seen, nodes) != nodes;
}

void RememberNode(const ThreadState& thread, const OpSite& site) {
  Nodes().Put(at::RecordFunction::currentThreadId(), thread.nodes_seen - 1,
              site);
}

void AddAutogradNode(OpContext* context) {
  struct LastNode {
    const void* address = nullptr;
    uint64_t number = 0;
    uint32_t name = 0;
    OpSite forward;
  };
  thread_local LastNode last;
  if (const auto node = torch::autograd::get_current_node()) {
    if (last.address != node.get() || last.number != node->sequence_nr()) {
      last = {node.get(), node->sequence_nr(),
              SiteTable::Get().InternName(node->name()),
              Nodes().Find(node->thread_id(), node->sequence_nr())};
    }
    context->node = last.name;
    context->forward = last.forward;
  }
  if (context->forward.stack == 0) context->forward.stack = backward_call;
}

// The bit of the innermost `with autocast` block; 0 outside any. The depth can
// be read only by changing it.
uint64_t AutocastBlock() {
  at::autocast::increment_nesting();
  const int depth = at::autocast::decrement_nesting();
  return depth > 0 ? uint64_t{1} << std::min(depth, 63) : 0;
}

// Autocast switches itself off before it passes an op on, so its state alone
// does not tell.
bool UnderAutocast(const ThreadState& thread) {
  return (AutocastBlock() & ~thread.disabled_autocasts) != 0 || AutocastIsOn();
}

bool InOptimizer(const ThreadState& thread) {
  return thread.module == 0 &&
         (thread.activity == Activity::kOptimizer ||
          (thread.activity == Activity::kOptimizerWithClosure &&
           !c10::GradMode::is_enabled()));
}

}  // namespace

bool InBackward() { return torch::autograd::get_current_graph_task_id() != -1; }

bool AutocastIsOn() {
  return !c10::impl::tls_is_dispatch_keyset_excluded(c10::DispatchKeySet(
      {c10::DispatchKey::AutocastCPU, c10::DispatchKey::AutocastCUDA}));
}

void NoteAutocastBlock() {
  uint64_t& disabled = ThisThread().disabled_autocasts;
  disabled =
      AutocastIsOn() ? disabled & ~AutocastBlock() : disabled | AutocastBlock();
}

OpContext CaptureContext(const OpTraits* op) {
  ThreadState& thread = ThisThread();
  if (thread.graph && thread.graph->node) {
    OpContext context = *thread.graph->node;
    context.own.op = op;
    return context;
  }
  const bool backward = InBackward();
  OpContext context{.own = {op, CaptureStack(backward), thread.module},
                    .autocast = UnderAutocast(thread),
                    .call = thread.module == 0 ? 0 : thread.call};
  if (backward) {
    context.phase = pb::BACKWARD;
    AddAutogradNode(&context);
    if (context.own.stack == 0) context.own.module = 0;
  } else if (InOptimizer(thread)) {
    context.phase = pb::OPTIMIZER;
  }
  if (op != nullptr && JustMadeNode(thread)) {
    context.in_graph = true;
    RememberNode(thread,
                 context.own.stack != 0 ? context.own : context.forward);
  }
  return context;
}

void NoteAutogradNode(const OpTraits& op) {
  ThreadState& thread = ThisThread();
  if (!JustMadeNode(thread)) return;
  RememberNode(thread, {&op, CaptureStack(InBackward()), thread.module});
}

void NoteBackwardCall() { backward_call = CaptureStack(/*in_backward=*/false); }

}  // namespace nanhound
