// The methods of Tracer for compiled graphs. See hook/compiled_graphs.h.
#include "tracer/step_log/step_checks.h"
#include "tracer/tape/tensor_facts.h"
#include "tracer/tracer.h"

namespace nanhound {
namespace {

constexpr double kShareToKeep = 0.1;  // Of the device.

}  // namespace

GraphMode Tracer::BeginGraph(TracedCall& call, InputsToKeep kept) {
  for (const at::Tensor& written : TensorsOf(call.arguments.slice(0, 1))) {
    if (IsPlain(written)) LetGo(StorageOf(written), /*for_good=*/false);
  }
  const c10::Device device = call.arguments.back().toDevice();
  return kept.bytes == 0 ||
                 kept.bytes <= RoomToKeep(device, /*at_each_step=*/false)
             ? GraphMode::kTraced
             : GraphMode::kTooLarge;
}

void Tracer::NoteCapture() {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    window_.Drain();
    damage_.ExcuseWarmUp();
  });
}

int64_t Tracer::RoomToKeep(c10::Device device, bool at_each_step) {
  if (options_.has_window_bytes()) return options_.window_bytes();
  const bool is_frugal = at_each_step && options_.watch() && device.is_cuda();
  return UseDevice(device) * (is_frugal ? kFrugalShare : kShareToKeep);
}

uint64_t Tracer::SignatureOf(absl::Span<const at::Tensor> tensors) {
  uint64_t signature = 0;
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    // The ops that read them will meet the same trouble, and report it.
    if (const auto failed = FailuresOf(tensors, scans_.scanners()); failed.ok())
      signature = nanhound::SignatureOf(*failed);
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
