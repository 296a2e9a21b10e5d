#include "tracer/site/thread_state.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <typeinfo>

#include "absl/strings/match.h"
#include "tracer/base/pool.h"
#include "tracer/site/site_table.h"

// ATen/autocast_mode.h would bring in every operator's header.
namespace at::autocast {
TORCH_API int increment_nesting();
TORCH_API int decrement_nesting();
}  // namespace at::autocast

namespace nanhound {
namespace {

// A backward op has no Python stack, so it is reported at the line of the
// forward op that made its autograd node. This remembers those of recent nodes,
// by the number that their thread gave them. It takes no lock: two threads that
// meet in one slot can at worst give a node the other's line.
class NodeSites {
 public:
  void Put(uint64_t thread, uint64_t node, const OpSite& site) {
    const uint64_t key = Key(thread, node);
    Slot& slot = slots_[key % kSlots];
    slot.key.store(key, std::memory_order_relaxed);
    slot.op.store(site.op, std::memory_order_release);
    slot.stack.store(site.stack, std::memory_order_relaxed);
    slot.module.store(site.module, std::memory_order_relaxed);
    PrefetchAfter(&slot);
  }

  OpSite Find(uint64_t thread, uint64_t node) const {
    const uint64_t key = Key(thread, node);
    // The backward pass goes the other way.
    __builtin_prefetch(&slots_[(key - kSlotsAhead) % kSlots]);
    const Slot& slot = slots_[key % kSlots];
    return slot.key == key ? OpSite{slot.op, slot.stack, slot.module}
                           : OpSite();
  }

 private:
  static constexpr uint64_t kSlots = 1 << 18;
  static constexpr uint64_t kSlotsAhead = 5;
  struct Slot {
    std::atomic<uint64_t> key;
    std::atomic<const OpTraits*> op;
    std::atomic<uint32_t> stack;
    std::atomic<uint32_t> module;
  };

  static uint64_t Key(uint64_t thread, uint64_t node) {
    return thread * 0x9e3779b97f4a7c15 + node;
  }

  std::array<Slot, kSlots> slots_;
};

NodeSites& Nodes() {
  static NodeSites& nodes = *new NodeSites();
  return nodes;
}

std::atomic<uint32_t> backward_call = 0;

// Autograd makes an op's node just before it redispatches to the hook.
bool JustMadeNode(ThreadState& thread) {
  const uint64_t nodes = at::sequence_number::peek();
  return std::exchange(thread.nodes_seen, nodes) != nodes;
}

void RememberNode(ThreadState& thread, const OpSite& site) {
  if (thread.autograd_id == 0)
    thread.autograd_id = at::RecordFunction::currentThreadId();
  Nodes().Put(thread.autograd_id, thread.nodes_seen - 1, site);
}

// Asking a node for its name is slow, and for torch's own the type settles it.
uint32_t NameOf(const torch::autograd::Node& node) {
  using Known = std::pair<const std::type_info*, uint32_t>;
  constinit thread_local std::array<Known, 127> by_type = {};
  const std::type_info& type = typeid(node);
  Known& known = by_type[reinterpret_cast<uintptr_t>(&type) % by_type.size()];
  if (known.first == &type) return known.second;
  const uint32_t name = SiteTable::Get().InternName(node.name());
  if (absl::StartsWith(type.name(), "N5torch8autograd9generated") ||
      absl::EndsWith(type.name(), "AccumulateGradE")) {
    known = {&type, name};
  }
  return name;
}

void AddAutogradNode(ThreadState& thread, OpContext* context) {
  auto& last = thread.node;
  if (const auto node = torch::autograd::get_current_node()) {
    if (last.address != node.get() || last.number != node->sequence_nr()) {
      last = {node.get(), node->sequence_nr(), NameOf(*node),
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
  constexpr c10::DispatchKeySet kAutocast(
      {c10::DispatchKey::AutocastCPU, c10::DispatchKey::AutocastCUDA});
  return !c10::impl::tls_is_dispatch_keyset_excluded(kAutocast);
}

void NoteAutocastBlock() {
  uint64_t& disabled = ThisThread().disabled_autocasts;
  disabled =
      AutocastIsOn() ? disabled & ~AutocastBlock() : disabled | AutocastBlock();
}

OpContext CaptureContext(const OpTraits* op, ThreadState& thread) {
  if (thread.graph && thread.graph->node) {
    OpContext context = *thread.graph->node;
    context.own.op = op;
    return context;
  }
  const bool backward = InBackward();
  OpContext context{
      .own = {op, CaptureStack(thread.stacks, backward), thread.module},
      .autocast = UnderAutocast(thread),
      .call = thread.module == 0 ? 0 : thread.call};
  if (backward) {
    context.phase = pb::BACKWARD;
    AddAutogradNode(thread, &context);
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

void NoteAutogradNode(const OpTraits& op, ThreadState& thread) {
  if (!JustMadeNode(thread)) return;
  RememberNode(thread,
               {&op, CaptureStack(thread.stacks, InBackward()), thread.module});
}

void NoteBackwardCall() {
  backward_call = CaptureStack(ThisThread().stacks, /*in_backward=*/false);
}

}  // namespace nanhound
