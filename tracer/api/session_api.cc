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

// Returns null, or why it could not start. `json` is a pb::Options; with no run
// id, a new run is made.
const char* StartFromJson(const char* json) {
  pb::Options options;
  const absl::Status status = FromJson(json, &options);
  return Problem(status.ok() ? Start(std::move(options)) : status);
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

// For a program with no Python, until it exits. See StartFromJson().
NANHOUND_API const char* nanhound_start_native(const char* options) {
  if (const char* problem = StartFromJson(options)) return problem;
  traced_from_outside = true;
  std::atexit(StopSession);
  next_terminate_handler = std::set_terminate(OnTerminate);
  return nullptr;
}

NANHOUND_API void nanhound_stop() {
  if (!traced_from_outside) StopSession();
}

NANHOUND_API const char* nanhound_take_incident() {
  const std::shared_ptr<Session> session = ActiveSession();
  const auto incident =
      session ? session->tracer().TakeIncident() : std::nullopt;
  return incident ? Lend(*incident) : nullptr;
}

namespace session_api {

const char* RunId() {
  const std::shared_ptr<Session> session = ActiveSession();
  return session ? Lend(session->tracer().run_id()) : nullptr;
}

// `library_folders` are separated by newlines.
void Connect(const char* library_folders, SiteTable::LineReader read_line,
             SiteTable::CellReader read_cell, ProcessDescriber describe,
             PeerVote vote) {
  SiteTable::Get().SetLibraryFolders(
      absl::StrSplit(library_folders, '\n', absl::SkipEmpty()));
  SiteTable::Get().SetLineReader(read_line);
  SiteTable::Get().SetCellReader(read_cell);
  SetProcessDescriber(describe);
  SetPeerVote(vote);
}

// While they are hidden, the calling thread's ops are the front end's own.
// Returns whether they were hidden already, as inside another op.
bool HideOps(bool hidden) {
  return std::exchange(ThisThread().running_op, hidden ? kUnloggedOp : 0) != 0;
}

void NoteUnseenCode(const char* what) {
  WithSession([&](Session& session) { session.NoteUnseenCode(what); });
}

// `storage` is Python's `UntypedStorage._cdata`.
void LetGo(c10::StorageImpl* storage, bool for_good) {
  WithSession([&](Session& session) {
    session.LetGo(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage),
                  for_good);
  });
}

void Miss(const char* what, const char* remedy, uint64_t count) {
  WithTracer([&](Tracer& tracer) { tracer.Miss(what, remedy, count); });
}

void ReleaseMemory() {
  WithSession([](Session& session) { session.ReleaseMemory(); });
}

void Pause(bool paused) {
  WithTracer(
      [&](Tracer& tracer) { paused ? tracer.Pause() : tracer.Resume(); });
}

void NoteUserPools(int change) {
  CountUserPools(change);
  // Its owner may unmap it under the tensors that a rerun would read.
  NoteUnseenCode("a memory pool of the program's own");
}

void BecomeWorker() {
  WithSession([](Session& session) { session.BecomeWorker(); });
}

void LeaveCupti() {
  if (!StopWatchingLaunches()) return;
  WithTracer([](Tracer& tracer) {
    tracer.Miss(Gap::kKernelNames, "CUPTI was left to torch.profiler");
  });
}

// See ProgramError. `finding` is JSON, and `names` are separated by spaces.
void ReportException(const char* finding, const char* messages,
                     ProgramError::Topic topic, const char* names,
                     Tensors tensors) {
  ProgramError error{.messages = messages, .topic = topic};
  if (!FromJson(finding, &error.finding).ok()) return;
  error.names = absl::StrSplit(names, ' ', absl::SkipEmpty());
  error.tensors.assign(tensors.begin(), tensors.end());
  WithSession(
      [&](Session& session) { session.ReportException(std::move(error)); });
}

void BeginTest(const char* name) {
  WithTracer([&](Tracer& tracer) { tracer.BeginTest(name); });
}

void EndTest(bool failed) {
  WithSession([&](Session& session) { session.EndTest(failed); });
}

// For the tests: the stems of the ops with a pass rule, separated by spaces.
const char* PassRuleOps() {
  return Lend(absl::StrJoin(WitnessRule::Stems(), " "));
}

constinit PythonMethod methods[] = {
    MayWait<StartFromJson>("start"),
    MayWait<nanhound_stop>("stop"),
    NeverWaits<nanhound_take_incident>("take_incident"),
    NeverWaits<Tracer::incident_due>("is_incident_due"),
    MayWait<RunId>("run_id"),
    MayWait<Connect>("connect"),
    NeverWaits<HideOps>("hide_ops"),
    MayWait<NoteUnseenCode>("note_unseen_code"),
    MayWait<LetGo>("let_go"),
    MayWait<Miss>("miss"),
    MayWait<ReleaseMemory>("release_memory"),
    NeverWaits<Pause>("pause"),
    MayWait<NoteUserPools>("count_user_pools"),
    MayWait<BecomeWorker>("become_worker"),
    MayWait<LeaveCupti>("leave_cupti"),
    MayWait<ReportException>("report_exception"),
    MayWait<BeginTest>("begin_test"),
    MayWait<EndTest>("end_test"),
    MayWait<PassRuleOps>("pass_rule_ops"),
};

}  // namespace session_api

absl::Span<PythonMethod> SessionMethods() { return session_api::methods; }

}  // namespace nanhound
