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
                       absl::Span<const int64_t> rows,
                       std::vector<int64_t> indices) {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    has_batches_ = true;
    const auto shared =
        std::make_shared<const std::vector<int64_t>>(std::move(indices));
    for (size_t i = 0; i < tensors.size(); ++i) {
      const at::Tensor& tensor = tensors[i];
      const std::optional<Region> region = TracedRegionOf(tensor);
      if (!region) continue;
      BatchPart part{.owner = StorageOf(tensor).getWeakStorageImpl(),
                     .storage = storages_.Of(StorageOf(tensor)).id(),
                     .extent = region->extent,
                     .row = rows[i],
                     .indices = shared};
      if (part.row < 0) {
        part.row = 0;
        part.row_bytes =
            shared->size() > 1 ? tensor.stride(0) * region->element_bytes : 0;
        // The samples must be outermost in memory.
        const auto others = static_cast<int64_t>(shared->size()) - 1;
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

void Tracer::NoteBatchResult(Arguments arguments, const at::Tensor& result) {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    findings_.batches().AddResult(arguments, result);
  });
}

void Tracer::SetSeries(std::vector<pb::Series> series) {
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    series_ = std::move(series);
  });
}

void Tracer::NoteBatchCopy(const at::Tensor& from, const at::Tensor& to) {
  const std::optional<Region> source = TracedRegionOf(from);
  const std::optional<Region> target = TracedRegionOf(to);
  if (!source || !target || from.strides() != to.strides()) return;
  Guarded([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const BatchPart* known = findings_.batches().Find(
        storages_.Of(StorageOf(from)).id(), source->extent);
    if (known == nullptr || known->extent != source->extent) return;
    BatchPart part = *known;
    part.owner = StorageOf(to).getWeakStorageImpl();
    part.storage = storages_.Of(StorageOf(to)).id();
    part.extent = target->extent;
    part.row_bytes =
        part.row_bytes / source->element_bytes * target->element_bytes;
    findings_.batches().Add(std::move(part));
  });
}

}  // namespace nanhound
