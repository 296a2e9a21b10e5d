// The methods of Tracer for compiled graphs. See hook/compiled_graphs.h.
#include "absl/hash/hash.h"
#include "tracer/step_log/step_checks.h"
#include "tracer/tape/tensor_facts.h"
#include "tracer/tracer.h"

namespace nanhound {
namespace {

constexpr int64_t kDeviceBytesPerKeptByte = 10;

}  // namespace

GraphMode Tracer::BeginGraph(TracedCall& call, int64_t bytes) {
  for (const at::Tensor& written : TensorsOf(call.arguments.slice(0, 1))) {
    if (IsPlain(written)) LetGo(StorageOf(written), /*for_good=*/false);
  }
  if (bytes == 0) return GraphMode::kTraced;
  const int64_t room = options_.has_window_bytes()
                           ? static_cast<int64_t>(options_.window_bytes())
                           : UseDevice(call.arguments.back().toDevice()) /
                                 kDeviceBytesPerKeptByte;
  return bytes <= room ? GraphMode::kTraced : GraphMode::kTooLarge;
}

uint64_t Tracer::SignatureOf(absl::Span<const at::Tensor> tensors) {
  uint64_t signature = 0;
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    StepChecks checks(scans_.scanners());
    const absl::Status queued = checks.Queue({}, tensors, {});
    const absl::StatusOr<StepChecks::Verdict> verdict = checks.Wait();
    // The ops that read them will meet the same trouble, and report it.
    if (!queued.ok() || !verdict.ok()) return;
    bool only_masks = true;
    for (const FailedCheck& check : verdict->failed) {
      const Census& census = check.census;
      only_masks &= census.nan == 0 && census.pos_inf == 0;
      signature =
          only_masks ? 1
                     : absl::HashOf(signature, check.index, census.nan > 0) | 2;
    }
  });
  return signature;
}

void Tracer::NoteGraphWrite(const at::Tensor& tensor,
                            const at::Tensor& before) {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (before.defined()) {
      storages_.HandOver(StorageOf(tensor), StorageOf(before));
      // What is written there op by op never reaches the program.
      storages_.Of(StorageOf(before)).ClearRoles();
    } else {
      // What a backward graph writes scales with the loss.
      const std::optional<GraphCall>& graph = ThisThread().graph;
      recorder_.RecordUnseenWrite(
          {.step = step_, .phase = graph ? graph->context.phase : pb::FORWARD},
          tensor);
    }
  });
}

}  // namespace nanhound
