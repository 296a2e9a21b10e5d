// The hook sees only an op. Which module and which part of the training loop it
// belongs to is told by the front end, or by autograd, and kept here for each
// thread. Every function acts on the calling thread.
#ifndef NANHOUND_TRACER_SITE_THREAD_STATE_H_
#define NANHOUND_TRACER_SITE_THREAD_STATE_H_

#include <cstdint>
#include <optional>
#include <utility>

#include "tracer/site/op_context.h"
#include "tracer/site/stack_capture.h"

namespace nanhound {

// What the front end says the thread is doing.
enum class Activity : int {
  kNone = 0,
  kOptimizer = 1,
  kOptimizerWithClosure = 2,  // Forward passes run inside it.
  kScalingLoss = 3,           // GradScaler.scale().
  kSeedingBackward = 4,       // backward(), before the engine starts.
};

// A `running_op` whose kernels need not be logged, since it is not on the tape
// or cannot assert. Unlike 0, it says that they do belong to an op.
inline constexpr uint64_t kUnloggedOp = ~uint64_t{0};

// A model reads its batch in its first few ops, or else a copy that is unknown.
inline constexpr uint8_t kFirstOpsOfModel = 24;

// A call of a compiled graph. Its ops are inner calls, but for those of a
// `node` that the front end runs by itself.
struct GraphCall {
  OpContext context;
  std::optional<OpContext> node;
};

struct ThreadState {
  uint32_t module = 0;
  uint32_t call = 0;  // Of the outermost module that it is in.
  // Bit n is set if the autocast block at depth n is a disabled one.
  uint64_t disabled_autocasts = 0;
  Activity activity = Activity::kNone;
  // An incident may be raised here. Helper threads would only swallow it.
  bool trains = false;
  bool in_tracer = false;        // The tracer's own code is running.
  bool in_watcher = false;       // Or the Watcher's, which may call the tracer.
  bool makes_graphs = false;     // It trains, though it may call no module.
  std::optional<bool> is_gloos;  // It is one of that library's threads.
  uint8_t uncounted_views = 0;   // The next traced op counts them.
  // Counts down from the start of each outermost module.
  uint8_t first_ops = 0;
  uint64_t running_op = 0;   // The sequence number of the op being run.
  uint64_t nodes_seen = 0;   // Autograd's count of nodes, at the last op.
  uint64_t autograd_id = 0;  // Autograd's number for it; 0 until needed.
  // The node that it last ran in a backward pass.
  struct {
    const void* address = nullptr;
    uint64_t number = 0;
    uint32_t name = 0;
    OpSite forward;
  } node;
  std::optional<GraphCall> graph;
  StackMemory stacks;
};

inline ThreadState& ThisThread() {
  constinit thread_local ThreadState state;
  // Else the compiler would call the dynamic linker again at each use.
  ThreadState* address = &state;
  asm("" : "+r"(address));
  return *address;
}

inline void CountView(ThreadState& thread) {
  if (thread.uncounted_views < UINT8_MAX) ++thread.uncounted_views;
}

// While it lives, the thread's ops are inner calls of the op `sequence`.
class RunningOp {
 public:
  RunningOp(ThreadState* thread, uint64_t sequence)
      : thread_(thread), outer_(std::exchange(thread->running_op, sequence)) {}
  RunningOp(const RunningOp&) = delete;
  RunningOp& operator=(const RunningOp&) = delete;
  ~RunningOp() { thread_->running_op = outer_; }

 private:
  ThreadState* const thread_;
  const uint64_t outer_;
};

bool InBackward();
bool AutocastIsOn();
// The thread has just entered a `with autocast` block, which may be disabled.
void NoteAutocastBlock();

// The context of an op that is about to run; `op` is null for a mere check. It
// may take the GIL. The step is left at 0.
OpContext CaptureContext(const OpTraits* op,
                         ThreadState& thread = ThisThread());

// For an op that needs no context of its own: notes it, if it has just made an
// autograd node, so that the node's ops can name their forward line.
void NoteAutogradNode(const OpTraits& op, ThreadState& thread);

// Backward ops with no forward op, such as accumulations, get this line.
void NoteBackwardCall();

}  // namespace nanhound

#endif  // NANHOUND_TRACER_SITE_THREAD_STATE_H_
