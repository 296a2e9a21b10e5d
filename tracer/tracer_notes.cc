// The methods of Tracer that take facts which only the front end knows.
#include <memory>
#include <utility>

#include "tracer/tape/tensor_facts.h"
#include "tracer/tracer.h"

namespace nanhound {

void Tracer::NoteLoss(double loss) {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { last_loss_ = loss; });
}

void Tracer::NoteSkippedUpdate() {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { ++skipped_updates_; });
}

void Tracer::NoteResume(std::optional<int64_t> steps) {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    // The program has only gone back to where it was.
    if (steps == step_) return;
    findings_.NoteResume(steps ? std::optional(*steps - step_) : std::nullopt);
  });
}

void Tracer::BeginTest(const std::string& name) {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    findings_.BeginTest(name);
  });
}

void Tracer::NoteBatch(absl::Span<const at::Tensor> tensors,
                       absl::Span<const int64_t> rows, Samples samples) {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    has_batches_ = true;
    const auto others = static_cast<int64_t>(samples.indices.size()) - 1;
    const auto shared = std::make_shared<const Samples>(std::move(samples));
    for (size_t i = 0; i < tensors.size(); ++i) {
      const at::Tensor& tensor = tensors[i];
      const std::optional<Region> region = TracedRegionOf(tensor);
      if (!region) continue;
      BatchPart part{.owner = StorageOf(tensor).getWeakStorageImpl(),
                     .storage = storages_.Of(StorageOf(tensor)).id(),
                     .extent = region->extent,
                     .row = rows[i],
                     .samples = shared};
      if (part.row < 0) {
        part.row = 0;
        part.row_bytes =
            others > 0 ? tensor.stride(0) * region->element_bytes : 0;
        // The samples must be outermost in memory.
        if (others > 0 && part.extent.bytes() > (others + 1) * part.row_bytes)
          continue;
      }
      findings_.batches().Add(std::move(part));
    }
  });
}

BatchView Tracer::BatchOf(const at::Tensor& tensor) {
  BatchView batch;
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    batch = findings_.batches().ViewOf(tensor);
  });
  return batch;
}

void Tracer::NoteBatchUse(const TracedCall& call, Arguments results) {
  const OpTraits& op = call.kind();
  if (call.context.phase != pb::FORWARD || call.context.in_graph ||
      !(op.copies || op.info.is_pointwise()) || op.info.may_write() ||
      results.size() != 1 || !results[0].isTensor()) {
    return;
  }
  const at::Tensor& result = results[0].toTensor();
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!op.casts || !NoteBatchCopy(call.arguments[0].toTensor(), result))
      findings_.batches().AddResult(call.arguments, result);
  });
}

bool Tracer::NoteBatchCopy(const at::Tensor& from, const at::Tensor& to) {
  if (!from.is_cpu()) return false;
  const std::optional<Region> source = TracedRegionOf(from);
  const std::optional<Region> target = TracedRegionOf(to);
  if (!source || !target || from.strides() != to.strides()) return false;
  const BatchPart* known = findings_.batches().Find(
      storages_.Of(StorageOf(from)).id(), source->extent);
  if (known == nullptr || known->extent != source->extent) return false;
  BatchPart part = *known;
  part.owner = StorageOf(to).getWeakStorageImpl();
  part.storage = storages_.Of(StorageOf(to)).id();
  part.extent = target->extent;
  part.row_bytes =
      part.row_bytes / source->element_bytes * target->element_bytes;
  findings_.batches().Add(std::move(part));
  return true;
}

void Tracer::SetSeries(std::vector<pb::Series> series) {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    series_ = std::move(series);
  });
}

}  // namespace nanhound
