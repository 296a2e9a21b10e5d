// The functions that the Python package and the preloaded library call, beside
// the public ones. A `tensor` is a TensorImpl*, Python's `Tensor._cdata`. Text
// that is returned lasts until the thread's next call. All are thread-safe.
#include <google/protobuf/util/json_util.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <exception>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "proto/base/status_macros.h"
#include "proto/base/text.h"
#include "proto/io/trace_folder.h"
#include "tracer/base/cpython.h"
#include "tracer/base/device.h"
#include "tracer/finding/environment.h"
#include "tracer/hook/active_session.h"
#include "tracer/hook/compiled_graphs.h"
#include "tracer/hook/cpp_steps.h"
#include "tracer/hook/install.h"
#include "tracer/hook/redispatch.h"
#include "tracer/include/nanhound/nanhound.h"
#include "tracer/site/launch_log.h"
#include "tracer/site/site_table.h"
#include "tracer/site/stack_capture.h"
#include "tracer/site/thread_state.h"
#include "tracer/tape/tensor_facts.h"
#include "tracer/tracer.h"
#include "tracer/watch/peers.h"

namespace nanhound {
namespace {

// In a program that `nanhound run` traces from start to end, a Scope is idle.
std::atomic<bool> traced_from_outside = false;

const char* Lend(std::string text) {
  thread_local std::string lent;
  lent = std::move(text);
  return lent.c_str();
}

const char* Problem(const absl::Status& status) {
  return status.ok() ? nullptr : Lend(std::string{status.message()});
}

absl::Status FromJson(const char* json, google::protobuf::Message* message) {
  const auto status =
      google::protobuf::util::JsonStringToMessage(json, message);
  return status.ok() ? absl::OkStatus()
                     : absl::InvalidArgumentError(status.ToString());
}

// How often this thread has called each outermost module.
absl::flat_hash_map<uint32_t, uint32_t>& CallsByModule() {
  thread_local absl::flat_hash_map<uint32_t, uint32_t> calls;
  return calls;
}

absl::Status Start(pb::Options options) {
  if (options.run_id().empty()) {
    std::error_code error;
    const auto folder = std::filesystem::absolute(options.output_dir(), error);
    if (!error) std::filesystem::create_directories(folder, error);
    if (error || access(folder.c_str(), W_OK | X_OK) != 0) {
      return absl::PermissionDeniedError(
          absl::StrCat("cannot write to the folder ", options.output_dir()));
    }
    options.set_output_dir(folder);
    options.set_run_id(NewRunId(folder));
  }
  NANHOUND_RETURN_IF_ERROR(InstallHook());
  ForgetModuleCalls();
  CallsByModule().clear();
  NANHOUND_RETURN_IF_ERROR(StartSession(options));
  ThisThread().trains = true;
  return absl::OkStatus();
}

absl::Status StartFromJson(const char* json) {
  pb::Options options;
  NANHOUND_RETURN_IF_ERROR(FromJson(json, &options));
  return Start(std::move(options));
}

template <typename Action>
void WithSession(Action&& action) {
  if (const std::shared_ptr<Session> session = ActiveSession())
    action(*session);
}

template <typename Action>
void WithTracer(Action&& action) {
  WithSession([&](Session& session) { action(session.tracer()); });
}

std::vector<at::Tensor> TensorsFromHandles(void* const* handles,
                                           int64_t count) {
  std::vector<at::Tensor> tensors(count);
  std::transform(handles, handles + count, tensors.begin(), TensorFromHandle);
  return tensors;
}

at::Tensor TensorOrNone(void* handle) {
  return handle ? TensorFromHandle(handle) : at::Tensor();
}

bool BeforeUpdate(const Update& update) {
  const std::shared_ptr<Session> session = ActiveSession();
  return session && session->BeforeUpdate(update);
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
    LeaveModuleCall();
    return std::exchange(thread.module, -2 - id);
  }
  EnterModuleCall();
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

std::terminate_handler next_terminate_handler = nullptr;

void OnTerminate() {
  try {
    if (const auto error = std::current_exception()) {
      std::rethrow_exception(error);
    }
  } catch (const std::exception& error) {
    pb::Finding finding;
    finding.mutable_failure()->set_message(ValidUtf8(error.what()));
    finding.mutable_failure()->set_exception_type(
        c10::demangle(typeid(error).name()));
    // With no handler for it, the stack that threw has not been unwound.
    for (pb::Frame& frame :
         SiteTable::Get().Frames(CaptureContext(nullptr).own.stack)) {
      finding.mutable_stack()->Add(std::move(frame));
    }
    WithSession([&](Session& s) {
      s.ReportException({finding, error.what()});
    });
  } catch (...) {
    // It has no message to report.
  }
  StopSession();
  next_terminate_handler();
}

}  // namespace

// Returns null, or why it could not start. `options` is a pb::Options; with no
// run id, a new run is made.
NANHOUND_API const char* nanhound_start(const char* options) {
  return Problem(StartFromJson(options));
}

NANHOUND_API const char* nanhound_start_in(const char* output_folder,
                                           int keep_going) {
  if (traced_from_outside) return nullptr;
  pb::Options options;
  options.set_output_dir(output_folder);
  options.set_keep_going(keep_going != 0);
  return Problem(Start(std::move(options)));
}

NANHOUND_API const char* nanhound_watch_in(const char* output_folder,
                                           int on_incident) {
  if (traced_from_outside) return nullptr;
  const auto action = static_cast<OnIncident>(on_incident);
  pb::Options options;
  options.set_output_dir(output_folder);
  options.set_watch(true);
  options.set_keep_going(action != OnIncident::kStop);
  options.set_skip_bad_steps(action == OnIncident::kSkip);
  return Problem(Start(std::move(options)));
}

NANHOUND_API int nanhound_before_step(void* const* parameters, int64_t count) {
  Update update{TensorsFromHandles(parameters, count)};
  for (const at::Tensor& parameter : update.parameters) {
    update.gradients.push_back(parameter.grad());
  }
  if (count > 0) update.optimizer = reinterpret_cast<uintptr_t>(parameters[0]);
  const bool skip = BeforeUpdate(update);
  if (skip) WithTracer([](Tracer& tracer) { tracer.NoteSkippedUpdate(); });
  return skip ? 1 : 0;
}

NANHOUND_API void nanhound_after_step(void* const* parameters, int64_t count) {
  WithSession([&](Session& session) {
    session.AfterUpdate(TensorsFromHandles(parameters, count));
    EndNativeStep(session);
  });
}

// For a program with no Python, until it exits. Returns as nanhound_start().
NANHOUND_API const char* nanhound_start_native(const char* options) {
  if (const char* problem = nanhound_start(options)) return problem;
  traced_from_outside = true;
  std::atexit(StopSession);
  next_terminate_handler = std::set_terminate(OnTerminate);
  return nullptr;
}

NANHOUND_API void nanhound_stop() {
  if (!traced_from_outside) StopSession();
}

NANHOUND_API void nanhound_hook_thread() {}

NANHOUND_API const char* nanhound_dispatch_key() {
  return c10::toString(kHookKey);
}

NANHOUND_API const char* nanhound_run_id() {
  const std::shared_ptr<Session> session = ActiveSession();
  return session ? Lend(session->tracer().run_id()) : nullptr;
}

// `library_folders` are separated by newlines.
NANHOUND_API void nanhound_connect(const char* library_folders,
                                   SiteTable::LineReader read_line,
                                   SiteTable::CellReader read_cell,
                                   ProcessDescriber describe) {
  SiteTable::Get().SetLibraryFolders(
      absl::StrSplit(library_folders, '\n', absl::SkipEmpty()));
  SiteTable::Get().SetLineReader(read_line);
  SiteTable::Get().SetCellReader(read_cell);
  SetProcessDescriber(describe);
}

NANHOUND_API void nanhound_connect_peers(PeerVote vote) { SetPeerVote(vote); }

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
  return BeforeUpdate({TensorsFromHandles(tensors, count),
                       TensorsFromHandles(tensors + count, count),
                       TensorsFromHandles(tensors + 2 * count, others),
                       static_cast<Update::Guard>(guard), first != 0, odd != 0,
                       optimizer, rate, TensorOrNone(rate_tensor),
                       TensorOrNone(gradient_scale)})
             ? 1
             : 0;
}

NANHOUND_API int nanhound_is_step_sampled() {
  const std::shared_ptr<Session> session = ActiveSession();
  return session && session->IsStepSampled() ? 1 : 0;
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
    session.NoteSecondMoments({TensorsFromHandles(tensors, count),
                               TensorsFromHandles(tensors + count, count),
                               correction});
  });
}

NANHOUND_API void nanhound_after_update(void* const* parameters,
                                        int64_t count) {
  WithSession([&](Session& session) {
    session.AfterUpdate(TensorsFromHandles(parameters, count));
  });
}

NANHOUND_API void nanhound_note_skipped_update() {
  WithTracer([](Tracer& tracer) { tracer.NoteSkippedUpdate(); });
}

// While they are hidden, the calling thread's ops are the front end's own.
NANHOUND_API void nanhound_hide_ops(int hidden) {
  ThisThread().running_op = hidden != 0 ? kUnloggedOp : 0;
}

NANHOUND_API void nanhound_note_unseen_code(const char* what) {
  WithSession([&](Session& session) { session.NoteUnseenCode(what); });
}

// `storage` is a StorageImpl*, Python's `UntypedStorage._cdata`.
NANHOUND_API void nanhound_let_go(void* storage) {
  WithSession([&](Session& session) {
    session.LetGo(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(
                      static_cast<c10::StorageImpl*>(storage)),
                  /*for_good=*/false);
  });
}

// Returns 1 if nothing more is wanted of the program.
NANHOUND_API int nanhound_end_step() {
  bool done = false;
  WithSession([&](Session& session) {
    session.EndStep();
    done = session.IsDone();
  });
  return done ? 1 : 0;
}

NANHOUND_API void nanhound_note_loss(double loss) {
  WithTracer([&](Tracer& tracer) { tracer.NoteLoss(loss); });
}

NANHOUND_API const char* nanhound_take_incident() {
  const std::shared_ptr<Session> session = ActiveSession();
  const auto incident =
      session ? session->tracer().TakeIncident() : std::nullopt;
  return incident ? Lend(*incident) : nullptr;
}

NANHOUND_API void nanhound_miss(const char* what, const char* remedy,
                                uint64_t count) {
  WithTracer([&](Tracer& tracer) { tracer.Miss(what, remedy, count); });
}

NANHOUND_API void nanhound_release_memory() {
  WithSession([](Session& session) { session.ReleaseMemory(/*all=*/false); });
}

NANHOUND_API void nanhound_pause(int paused) {
  WithSession([&](Session& session) {
    if (paused == 0) return session.tracer().Resume();
    session.ReleaseMemory(/*all=*/true);
    session.tracer().Pause();
  });
}

NANHOUND_API void nanhound_count_user_pools(int change) {
  CountUserPools(change);
  // Its owner may unmap it under the tensors that a rerun would read.
  nanhound_note_unseen_code("a memory pool of the program's own");
}

NANHOUND_API void nanhound_become_worker() {
  WithSession([](Session& session) { session.BecomeWorker(); });
}

NANHOUND_API void nanhound_leave_cupti() {
  if (!StopWatchingLaunches()) return;
  WithTracer([](Tracer& tracer) {
    tracer.Miss(Gap::kKernelNames, "CUPTI was left to torch.profiler");
  });
}

// See ProgramError. `finding` is JSON, and `names` are separated by spaces.
NANHOUND_API void nanhound_report_exception(const char* finding,
                                            const char* messages, int topic,
                                            const char* names,
                                            void* const* tensors) {
  ProgramError error{.messages = messages,
                     .topic = static_cast<ProgramError::Topic>(topic)};
  if (!FromJson(finding, &error.finding).ok()) return;
  error.names = absl::StrSplit(names, ' ', absl::SkipEmpty());
  error.tensors =
      TensorsFromHandles(tensors, static_cast<int64_t>(error.names.size()));
  WithSession(
      [&](Session& session) { session.ReportException(std::move(error)); });
}

NANHOUND_API void nanhound_begin_test(const char* name) {
  WithTracer([&](Tracer& tracer) { tracer.BeginTest(name); });
}

NANHOUND_API void nanhound_end_test(int failed) {
  WithSession([&](Session& session) { session.EndTest(failed != 0); });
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
    tracer.NoteBatch(TensorsFromHandles(tensors, count),
                     absl::MakeSpan(rows, count), {indices, indices + samples});
  });
}

NANHOUND_API void nanhound_note_autocast_block() { NoteAutocastBlock(); }

// See hook/compiled_graphs.h for these. `tensors` has the written ones first.
// `gpu` is -1 for the host. It returns a GraphMode.
NANHOUND_API int nanhound_enter_graph(void* const* tensors, int64_t written,
                                      int64_t read, int64_t call, int gpu,
                                      int64_t bytes_to_keep, int random,
                                      int makes_graph, int op_by_op) {
  GraphMode mode = GraphMode::kUnseen;
  WithSession([&](Session& session) {
    mode = EnterGraph(
        session,
        {TensorsFromHandles(tensors, written),
         TensorsFromHandles(tensors + written, read), call,
         gpu < 0 ? c10::Device(c10::kCPU) : c10::Device(c10::kCUDA, gpu),
         bytes_to_keep, random != 0, makes_graph != 0, op_by_op != 0});
  });
  return static_cast<int>(mode);
}

NANHOUND_API void nanhound_leave_graph() { LeaveGraph(); }

NANHOUND_API void nanhound_log_graph_results(void* const* tensors,
                                             int64_t count) {
  WithSession([&](Session& session) {
    session.EndGraph({TensorsFromHandles(tensors, count)});
  });
}

NANHOUND_API uint64_t nanhound_signature_of(void* const* tensors,
                                            int64_t count) {
  uint64_t signature = 0;
  WithTracer([&](Tracer& tracer) {
    signature = tracer.SignatureOf(TensorsFromHandles(tensors, count));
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

// For the tests: the stems of the ops with a pass rule, separated by spaces.
NANHOUND_API const char* nanhound_pass_rule_ops() {
  return Lend(absl::StrJoin(WitnessRule::Stems(), " "));
}

}  // namespace nanhound
