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

  // The tensors must be readable, and are not held. While it is full, or after
  // a failure, `use` is dropped. It gets the largest finite magnitudes, or NaN
  // where there is none.
  void Add(absl::Span<const at::Tensor> tensors, Use use) {
    AddRequest(tensors, {.use = std::move(use)});
  }
  // The same, but it gets the norms, or NaN where one is not finite.
  void AddNorms(absl::Span<const at::Tensor> tensors, Use use) {
    AddRequest(tensors, {.use = std::move(use), .of_norms = true});
  }
  // Then only what every step needs should be added.
  bool IsHalfFull() const;
  // Calls each `use` in order, and gives the first failure since the last call.
  absl::Status Wait();

 private:
  struct Request {
    std::vector<std::unique_ptr<PendingScan>> scans;
    Use use;
    bool of_norms = false;
  };

  void AddRequest(absl::Span<const at::Tensor> tensors, Request request);
  absl::Status Queue(absl::Span<const at::Tensor> tensors, Request* request);

  Scanners scanners_;
  std::vector<Request> requests_;
  absl::Status status_;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_INSTABILITY_READINGS_H_
