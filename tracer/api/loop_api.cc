// The training loop: modules, checks, updates and steps. See api_support.h.
#include "tracer/api/api_support.h"
#include "tracer/base/cpython.h"
#include "tracer/hook/cpp_steps.h"
#include "tracer/site/site_table.h"
#include "tracer/site/stack_capture.h"
#include "tracer/site/thread_state.h"

namespace nanhound {
namespace {

bool BeforeUpdate(Update update) {
  const std::shared_ptr<Session> session = ActiveSession();
  if (!session) return false;
  update.context = CaptureContext(nullptr);
  session->ExpectUpdate(update);
  return session->BeforeUpdate(update);
}

Role RoleOf(int damage, const char* name) {
  return {static_cast<pb::Damage::Type>(damage),
          SiteTable::Get().InternName(name)};
}

// Enters the module `id`, and returns the id that was current. An id of -1 only
// asks, and one of -2 - n goes back to the module n.
uint32_t SetModule(int64_t id) {
  ThreadState& thread = ThisThread();
  if (id == -1) return thread.module;
  if (id < 0) {
    LeaveModuleCall(thread.stacks);
    return std::exchange(thread.module, -2 - id);
  }
  EnterModuleCall(thread.stacks);
  if (thread.module == 0) {
    thread.trains = true;
    thread.call = ++CallsByModule()[id];
    // An optimizer that raised has not said that it was done.
    if (thread.activity == Activity::kOptimizer) {
      thread.activity = Activity::kNone;
    }
  }
  return std::exchange(thread.module, id);
}

}  // namespace

NANHOUND_API int nanhound_before_step(void* const* parameters, int64_t count) {
  const BorrowedTensors weights(parameters, count);
  std::vector<at::Tensor> gradients;
  for (const at::Tensor& weight : weights.all())
    gradients.push_back(weight.grad());
  Update update{weights.all(), gradients};
  if (count > 0) update.optimizer = reinterpret_cast<uintptr_t>(parameters[0]);
  const bool skip = BeforeUpdate(std::move(update));
  if (skip) WithTracer([](Tracer& tracer) { tracer.NoteSkippedUpdate(); });
  return skip ? 1 : 0;
}

NANHOUND_API void nanhound_after_step(void* const* parameters, int64_t count) {
  WithSession([&](Session& session) {
    session.AfterUpdate(BorrowedTensors(parameters, count).all());
    EndNativeStep(session);
  });
}

NANHOUND_API uint32_t nanhound_module_id(const char* path, const char* type) {
  return SiteTable::Get().InternName(path, type);
}

// Returns SetModule() as a Python function, which is far quicker to call than
// one of ctypes. `caller` is the code that calls it around each module.
NANHOUND_API void* nanhound_module_setter(void* caller) {
  static PythonMethodOfOne method{
      "set_module", [](void*, void* id) {
        return PyLong_FromSsize_t(SetModule(PyLong_AsSsize_t(id)));
      }};
  SetModuleCallCode(caller);
  return PyCFunction_NewEx(&method, nullptr, nullptr);
}

// Returns the Activity that was current.
NANHOUND_API int nanhound_set_activity(int activity) {
  if (static_cast<Activity>(activity) == Activity::kSeedingBackward) {
    NoteBackwardCall();
  }
  return static_cast<int>(
      std::exchange(ThisThread().activity, static_cast<Activity>(activity)));
}

// `damage` is a pb::Damage::Type. `replaced` may be null.
NANHOUND_API void nanhound_check(void* tensor, int damage, const char* name,
                                 void* replaced) {
  WithSession([&](Session& session) {
    session.Check(CaptureContext(nullptr), TensorFromHandle(tensor),
                  RoleOf(damage, name), TensorOrNone(replaced));
  });
}

NANHOUND_API void nanhound_watch(void* tensor, int damage, const char* name) {
  WithSession([&](Session& session) {
    session.SetRole(TensorFromHandle(tensor), RoleOf(damage, name));
  });
}

// See Update. `tensors` holds `count` parameters, their gradients, and `others`
// gradients more. The last two arguments may be null. Returns 1 if the update
// is to be skipped.
NANHOUND_API int nanhound_before_update(void* const* tensors, int64_t count,
                                        int64_t others, int guard, int first,
                                        int odd, uint64_t optimizer,
                                        double rate, void* rate_tensor,
                                        void* gradient_scale) {
  return BeforeUpdate({BorrowedTensors(tensors, count).all(),
                       BorrowedTensors(tensors + count, count).all(),
                       BorrowedTensors(tensors + 2 * count, others).all(),
                       static_cast<Update::Guard>(guard), first != 0, odd != 0,
                       optimizer, rate, TensorOrNone(rate_tensor),
                       TensorOrNone(gradient_scale)})
             ? 1
             : 0;
}

NANHOUND_API void nanhound_note_module_output(uint32_t module, void* output) {
  WithSession([&](Session& session) {
    session.NoteModuleOutput(module, TensorFromHandle(output));
  });
}

NANHOUND_API void nanhound_note_norm_before_clipping(void* norm) {
  WithSession([&](Session& session) {
    session.NoteNormBeforeClipping(TensorFromHandle(norm));
  });
}

// `tensors` holds `count` parameters, and then their moments.
NANHOUND_API void nanhound_note_second_moments(void* const* tensors,
                                               int64_t count,
                                               double correction) {
  WithSession([&](Session& session) {
    session.NoteSecondMoments({BorrowedTensors(tensors, count).all(),
                               BorrowedTensors(tensors + count, count).all(),
                               correction});
  });
}

NANHOUND_API void nanhound_after_update(void* const* parameters,
                                        int64_t count) {
  WithSession([&](Session& session) {
    session.AfterUpdate(BorrowedTensors(parameters, count).all());
  });
}

NANHOUND_API void nanhound_note_skipped_update() {
  WithTracer([](Tracer& tracer) { tracer.NoteSkippedUpdate(); });
}

// Returns 1 if nothing more is wanted of the program, plus 2 if the next step
// is sampled.
NANHOUND_API int nanhound_end_step() {
  int answer = 0;
  WithSession([&](Session& session) {
    session.EndStep();
    answer = (session.IsDone() ? 1 : 0) | (session.IsStepSampled() ? 2 : 0);
  });
  return answer;
}

NANHOUND_API void nanhound_note_loss(double loss) {
  WithTracer([&](Tracer& tracer) { tracer.NoteLoss(loss); });
}

// `steps` is negative if it is not known.
NANHOUND_API void nanhound_note_resume(int64_t steps) {
  WithTracer([&](Tracer& tracer) {
    tracer.NoteResume(steps < 0 ? std::nullopt : std::optional(steps));
  });
}

// See Tracer::NoteBatch. A row is -1 for a tensor that has all the samples.
NANHOUND_API void nanhound_note_batch(void* const* tensors, const int64_t* rows,
                                      int64_t count, const int64_t* indices,
                                      int64_t samples) {
  WithTracer([&](Tracer& tracer) {
    tracer.NoteBatch(BorrowedTensors(tensors, count).all(),
                     absl::MakeSpan(rows, count), {indices, indices + samples});
  });
}

NANHOUND_API void nanhound_note_autocast_block() { NoteAutocastBlock(); }

}  // namespace nanhound
