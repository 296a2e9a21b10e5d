#include "tracer/hook/active_session.h"

#include <pthread.h>

#include <atomic>
#include <deque>
#include <utility>

#include "proto/base/status_macros.h"
#include "proto/io/fix.h"
#include "tracer/base/locks.h"
#include "tracer/instability/monitored_session.h"
#include "tracer/tracer.h"
#include "tracer/watch/step_saver.h"
#include "tracer/watch/watcher.h"

namespace nanhound {
namespace {

std::shared_ptr<Session>* active ABSL_GUARDED_BY(TableMutex()) =
    new std::shared_ptr<Session>;
// The hook reads this with no lock, so what it has pointed to is never freed.
std::atomic<const std::weak_ptr<Session>*> published = nullptr;

// Returns the one that was active.
std::shared_ptr<Session> Activate(std::shared_ptr<Session> session)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(TableMutex()) {
  static auto& all = *new std::deque<std::weak_ptr<Session>>;
  published = session ? &all.emplace_back(session) : nullptr;
  return std::exchange(*active, std::move(session));
}

}  // namespace

std::shared_ptr<Session> ActiveSession() {
  const std::weak_ptr<Session>* session = published;
  return session != nullptr ? session->lock() : nullptr;
}

absl::Status StartSession(const pb::Options& options) {
  // A child must not touch its parent's tape, let alone free its GPU tensors.
  static const int registered =
      pthread_atfork(nullptr, nullptr, []() ABSL_NO_THREAD_SAFETY_ANALYSIS {
        active = new std::shared_ptr<Session>;
        published = nullptr;
      });
  static_cast<void>(registered);
  if (ActiveSession()) {
    return absl::FailedPreconditionError("it is tracing already");
  }
  ThisThread().uncounted_views = 0;
  std::unique_ptr<FixApplier> fixer;
  if (!options.fix_file().empty()) {
    NANHOUND_ASSIGN_OR_RETURN(const pb::Fix fix, ReadFix(options.fix_file()));
    fixer = std::make_unique<FixApplier>(fix);
  }
  auto tracer =
      std::make_unique<Tracer>(options, std::move(fixer), StopSession);
  std::shared_ptr<Session> session;
  if (options.has_save_step()) {
    session = std::make_shared<StepSaver>(options, std::move(tracer));
  } else if (options.watch()) {
    session = std::make_shared<Watcher>(options, std::move(tracer));
  } else {
    session = std::move(tracer);
  }
  if (SamplingInterval(options) != 0)
    session = std::make_shared<MonitoredSession>(options, std::move(session));
  const Lock lock(TableMutex());
  Activate(std::move(session));
  return absl::OkStatus();
}

void ReplaceSession(std::shared_ptr<Session> session) {
  const Lock lock(TableMutex());
  // The old one goes with the parameter, once the lock is free.
  if (*active) session = Activate(std::move(session));
}

void StopSession() {
  std::shared_ptr<Session> session = ActiveSession();
  if (session) session->LookIntoFailures();
  {
    const Lock lock(TableMutex());
    session = Activate(nullptr);
  }
  if (session && !session->Finish()) new std::shared_ptr<Session>(session);
}

}  // namespace nanhound
