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
  if (tensors.empty()) return absl::OkStatus();
  const DefaultStreamScope no_external_stream;
  std::vector<ScanItem> items;
  c10::Device device = c10::kCPU;
  const auto submit = [&]() -> absl::Status {
    if (items.empty()) return absl::OkStatus();
    NANHOUND_ASSIGN_OR_RETURN(Scanner * scanner, scanners_.For(device));
    NANHOUND_ASSIGN_OR_RETURN(request->scans.emplace_back(),
                              scanner->Scan(items, CurrentStream(device)));
    items.clear();
    return absl::OkStatus();
  };
  for (const at::Tensor& given : tensors) {
    const at::Tensor values = SparseValuesOf(given);
    const at::Tensor& tensor = values.defined() ? values : given;
    request->readable.push_back(IsReadable(tensor));
    if (!request->readable.back()) continue;
    if (tensor.device() != device) NANHOUND_RETURN_IF_ERROR(submit());
    device = tensor.device();
    items.push_back(ScanItemOf(StorageOf(tensor),
                               TracedRegionOf(tensor).value_or(Region())));
    items.back().wants_squares = request->quantity == Quantity::kNorm;
    if (request->quantity == Quantity::kValue)
      items.push_back(SignItemOf(items.back(), tensor.element_size()));
  }
  return submit();
}

absl::Status Readings::Wait() {
  absl::Status status = std::exchange(status_, absl::OkStatus());
  for (const Request& request : std::exchange(requests_, {})) {
    std::vector<Census> censuses;
    for (const std::unique_ptr<PendingScan>& scan : request.scans) {
      NANHOUND_RETURN_IF_ERROR(scan->Wait(kScanPatience));
      censuses.insert(censuses.end(), scan->answer().begin(),
                      scan->answer().end());
    }
    std::vector<double> values(request.readable.size());
    auto next = censuses.begin();
    for (size_t i = 0; i < values.size(); ++i) {
      if (!request.readable[i]) continue;
      values[i] = request.quantity == Quantity::kNorm ? NormOf(*next++)
                                                      : LargestOf(*next++);
      if (request.quantity == Quantity::kValue && IsNegative(*next++))
        values[i] = -values[i];
    }
    request.use(values);
  }
  return status;
}

}  // namespace nanhound
