// Reading a number from a GPU would make the program wait for it. So each is
// queued as a scan, and used once the step has to wait anyway. Not thread-safe.
#ifndef NANHOUND_TRACER_INSTABILITY_READINGS_H_
#define NANHOUND_TRACER_INSTABILITY_READINGS_H_

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "tracer/record/scanners.h"

namespace nanhound {

// Whether it is a plain tensor of real floats, with elements.
bool IsReadable(const at::Tensor& tensor);

class Readings {
 public:
  // Gets a number for each tensor.
  using Use = std::function<void(absl::Span<const double>)>;

  explicit Readings(int cpu_delay_polls) : scanners_(cpu_delay_polls) {}

  // The tensors are not held. One that is not readable counts as 0, and a
  // sparse one as its values. While it is full, or after a failure, `use` is
  // dropped. It gets the largest finite magnitudes, or NaN where there is none.
  void Add(absl::Span<const at::Tensor> tensors, Use use) {
    AddRequest(tensors, {std::move(use), Quantity::kLargest});
  }
  // The same, but it gets the norms, or NaN where one is not finite.
  void AddNorms(absl::Span<const at::Tensor> tensors, Use use) {
    AddRequest(tensors, {std::move(use), Quantity::kNorm});
  }
  // The same for a tensor of one element, with its sign.
  void AddValue(const at::Tensor& tensor, Use use) {
    AddRequest({&tensor, 1}, {std::move(use), Quantity::kValue});
  }
  // Then only what every step needs should be added.
  bool IsHalfFull() const;
  // Calls each `use` in order, and gives the first failure since the last call.
  absl::Status Wait();

 private:
  enum class Quantity { kLargest, kNorm, kValue };
  struct Request {
    Use use;
    Quantity quantity = Quantity::kLargest;
    std::vector<bool> readable;
    std::vector<std::unique_ptr<PendingScan>> scans;
  };

  void AddRequest(absl::Span<const at::Tensor> tensors, Request request);
  absl::Status Queue(absl::Span<const at::Tensor> tensors, Request* request);

  Scanners scanners_;
  std::vector<Request> requests_;
  absl::Status status_;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_INSTABILITY_READINGS_H_
