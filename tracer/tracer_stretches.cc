// The methods of Tracer that only a Watcher calls.
#include <utility>

#include "tracer/record/assert_guards.h"
#include "tracer/site/launch_log.h"
#include "tracer/tracer.h"

namespace nanhound {

bool Tracer::has_incident() {
  const Lock lock(mutex_);
  return findings_.saved_incident();
}

uint64_t Tracer::damage_count() {
  const Lock lock(mutex_);
  return findings_.damage_count();
}

void Tracer::BeginStretch(Stretch stretch) {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    window_.SetFrugal(stretch == Stretch::kRoutine);
    reruns_ += stretch == Stretch::kRerun ? 1 : 0;
    wants_launches_ = stretch == Stretch::kSuspect;
  });
}

void Tracer::FollowLaunches(c10::Device gpu) {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (std::exchange(follows_launches_, true)) return;
    wants_launches_ = true;
    UseGpu(gpu);
  });
}

void Tracer::Drain() {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { window_.Drain(); });
}

void Tracer::EndStretch() {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    window_.Drain();
    if (!scans_.health().ok()) return;
    damage_.CloseBirths();
    window_.Release();
    storages_.ForgetValues();
    wants_launches_ = false;
    if (!follows_launches_) PauseWatchingLaunches();
  });
}

void Tracer::NoteGoodGradients() {
  const Lock lock(mutex_);
  damage_.NoteGoodGradients();
}

bool Tracer::Guard(TracedCall& call, bool wait) {
  bool asserts = false;
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    Shared<Op> op = NewOp(call.context);
    op->guard_only = true;
    recorder_.RecordArguments(*op, call.arguments);
    QueueGuards(*op, call.arguments, &scans_);
    for (const IndexGuard& guard : op->guards) {
      asserts |= wait && (!guard.check->Wait(kScanPatience).ok() ||
                          guard.check->answer());
    }
    call.op = std::move(op);
  });
  return asserts;
}

void Tracer::HandOver(const c10::Storage& from, const c10::Storage& to) {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    storages_.HandOver(from, to);
  });
}

void Tracer::NoteTwin(const c10::StorageImpl* owner, int64_t begin,
                      const c10::Storage& twin) {
  if (owner == nullptr || !has_batches()) return;
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    findings_.batches().AddTwin(owner, begin, storages_.Of(twin).id());
  });
}

Role Tracer::RoleOf(const c10::Storage& storage, const Extent& extent) {
  Role role;
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    role = storages_.Of(storage).RoleOf(extent);
  });
  return role;
}

bool Tracer::MustNotHold(const c10::Storage& storage) {
  if (!let_some_go_for_good_) return false;
  bool must_not = false;
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    must_not = storages_.Of(storage).must_not_hold;
  });
  return must_not;
}

int64_t Tracer::UseDevice(c10::Device device) {
  int64_t bytes = 0;
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (device.is_cuda()) UseGpu(device);
    bytes = MemoryOf(device).total;
    // A killed program must leave a trace that says so.
    if (!output_.used()) WriteSummary(/*finished=*/false);
  });
  return bytes;
}

void Tracer::CheckGpu() {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (output_.gpu()) scans_.CheckHealth(*output_.gpu());
  });
}

void Tracer::Save(Draft draft, uint64_t site) {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const pb::Finding& finding = draft.finding;
    if (findings_.CountRepeat(finding.severity(), site, finding.step())) return;
    findings_.Save({std::move(draft), site});
  });
}

void Tracer::RepeatLastIncident() {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    findings_.RepeatLastIncident(step_);
  });
}

void Tracer::Fault(Gap gap, absl::string_view cause) {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    coverage_.Fault(gap, cause);
  });
}

}  // namespace nanhound
