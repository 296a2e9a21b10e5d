#include "tracer/record/assert_guards.h"

#include <algorithm>
#include <utility>

#include "tracer/base/device.h"
#include "tracer/ops/index_bounds.h"

namespace nanhound {

const Operand* GpuInput(const Op& op) {
  const auto found =
      std::find_if(op.inputs.begin(), op.inputs.end(),
                   [](const Operand& input) { return !input.device.is_cpu(); });
  return found == op.inputs.end() ? nullptr : &*found;
}

void QueueGuards(Op& op, Arguments arguments, ScanQueue* scans) {
  if (op.kind()->asserts != Asserts::kOnIndices || op.partly_traced) return;
  for (const IndexBounds& bounds : IndexBoundsOf(op.kind()->info, arguments)) {
    const at::Tensor& indices = bounds.indices;
    IndexItem item{indices.const_data_ptr(),
                   indices.scalar_type() == at::kLong,
                   {},
                   bounds.low,
                   bounds.high,
                   bounds.ignored};
    for (int64_t dim = 0; dim < indices.dim(); ++dim) {
      item.dims.push_back({indices.size(dim), indices.stride(dim)});
    }
    Scanner* scanner = scans->ScannerFor(indices.device());
    if (scanner == nullptr) continue;
    auto check = scanner->CheckIndices(item, CurrentStream(indices.device()));
    if (!check.ok()) continue;
    op.guards.push_back({indices.device(), bounds.argument, item.data,
                         bounds.low, bounds.high, *std::move(check)});
  }
}

const IndexGuard* BadGuardOf(const Op& op) {
  for (const IndexGuard& guard : op.guards) {
    if (guard.check->Wait(absl::ZeroDuration()).ok() && guard.check->answer()) {
      return &guard;
    }
  }
  return nullptr;
}

std::unique_ptr<PendingScan> QueueMarker(const Op& op, ScanQueue* scans) {
  const Operand& input = *GpuInput(op);
  Scanner* scanner = scans->ScannerFor(input.device);
  if (scanner == nullptr) return nullptr;
  auto marker = scanner->Scan({}, input.stream);
  if (marker.ok()) return *std::move(marker);
  scans->CheckHealth(input.device);
  return nullptr;
}

}  // namespace nanhound
