#include "tracer/instability/readings.h"

#include <cmath>
#include <optional>
#include <utility>

#include "proto/base/status_macros.h"
#include "tracer/record/scan_queue.h"
#include "tracer/tape/scan_item.h"
#include "tracer/tape/tensor_facts.h"

namespace nanhound {
namespace {

// A program that never steps an optimizer must not pile them up.
constexpr size_t kMostRequests = 8192;

double LargestOf(const Census& census) {
  return census.clean() || census.max_abs > 0 ? census.max_abs : std::nan("");
}

}  // namespace

bool IsReadable(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_floating_point() &&
         tensor.element_size() > 1 && TracedRegionOf(tensor).has_value();
}

bool Readings::IsHalfFull() const {
  return 2 * requests_.size() >= kMostRequests;
}

void Readings::AddRequest(absl::Span<const at::Tensor> tensors,
                          Request request) {
  if (requests_.size() >= kMostRequests || !status_.ok()) return;
  status_ = Queue(tensors, &request);
  if (status_.ok()) requests_.push_back(std::move(request));
}

absl::Status Readings::Queue(absl::Span<const at::Tensor> tensors,
                             Request* request) {
  const DefaultStreamScope no_external_stream;
  std::vector<ScanItem> items;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const std::optional<Region> region = TracedRegionOf(tensors[i]);
    if (!region) return absl::InternalError("a tensor cannot be scanned");
    items.push_back(
        ScanItemOf(static_cast<const char*>(StorageOf(tensors[i]).data()) +
                       region->extent.begin,
                   *region));
    items.back().wants_squares = request->of_norms;
    const c10::Device device = tensors[i].device();
    if (i + 1 < tensors.size() && tensors[i + 1].device() == device) continue;
    NANHOUND_ASSIGN_OR_RETURN(Scanner * scanner, scanners_.For(device));
    NANHOUND_ASSIGN_OR_RETURN(request->scans.emplace_back(),
                              scanner->Scan(items, CurrentStream(device)));
    items.clear();
  }
  return absl::OkStatus();
}

absl::Status Readings::Wait() {
  absl::Status status = std::exchange(status_, absl::OkStatus());
  std::vector<double> values;
  for (const Request& request : std::exchange(requests_, {})) {
    values.clear();
    for (const std::unique_ptr<PendingScan>& scan : request.scans) {
      NANHOUND_RETURN_IF_ERROR(scan->Wait(kScanPatience));
      for (const Census& census : scan->answer()) {
        values.push_back(request.of_norms ? NormOf(census) : LargestOf(census));
      }
    }
    request.use(values);
  }
  return status;
}

}  // namespace nanhound
