// A session's start, pauses and end, and how a run fails. See api_support.h.
#include <unistd.h>

#include <cstdlib>
#include <exception>
#include <filesystem>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "proto/base/status_macros.h"
#include "proto/base/text.h"
#include "proto/io/trace_folder.h"
#include "tracer/api/api_support.h"
#include "tracer/base/device.h"
#include "tracer/finding/environment.h"
#include "tracer/hook/active_session.h"
#include "tracer/hook/install.h"
#include "tracer/hook/redispatch.h"
#include "tracer/site/launch_log.h"
#include "tracer/site/site_table.h"
#include "tracer/site/stack_capture.h"
#include "tracer/site/thread_state.h"
#include "tracer/watch/peers.h"

namespace nanhound {
namespace {

// In a program that `nanhound run` traces from start to end, a Scope is idle.
std::atomic<bool> traced_from_outside = false;

const char* Problem(const absl::Status& status) {
  return status.ok() ? nullptr : Lend(std::string{status.message()});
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

// While they are hidden, the calling thread's ops are the front end's own.
// Returns 1 if they were hidden already, as inside another op.
NANHOUND_API int nanhound_hide_ops(int hidden) {
  const uint64_t running = hidden != 0 ? kUnloggedOp : 0;
  return std::exchange(ThisThread().running_op, running) != 0 ? 1 : 0;
}

NANHOUND_API void nanhound_note_unseen_code(const char* what) {
  WithSession([&](Session& session) { session.NoteUnseenCode(what); });
}

// `storage` is a StorageImpl*, Python's `UntypedStorage._cdata`.
NANHOUND_API void nanhound_let_go(void* storage, int for_good) {
  WithSession([&](Session& session) {
    session.LetGo(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(
                      static_cast<c10::StorageImpl*>(storage)),
                  for_good != 0);
  });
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
  WithSession([](Session& session) { session.ReleaseMemory(); });
}

NANHOUND_API void nanhound_pause(int paused) {
  WithTracer(
      [&](Tracer& tracer) { paused != 0 ? tracer.Pause() : tracer.Resume(); });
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
  for (size_t i = 0; i < error.names.size(); ++i)
    error.tensors.push_back(TensorFromHandle(tensors[i]));
  WithSession(
      [&](Session& session) { session.ReportException(std::move(error)); });
}

NANHOUND_API void nanhound_begin_test(const char* name) {
  WithTracer([&](Tracer& tracer) { tracer.BeginTest(name); });
}

NANHOUND_API void nanhound_end_test(int failed) {
  WithSession([&](Session& session) { session.EndTest(failed != 0); });
}

// For the tests: the stems of the ops with a pass rule, separated by spaces.
NANHOUND_API const char* nanhound_pass_rule_ops() {
  return Lend(absl::StrJoin(WitnessRule::Stems(), " "));
}

}  // namespace nanhound
