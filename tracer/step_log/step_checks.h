// `watch` looks at only a few tensors of a step: its loss, gradients, weights
// and outputs. Their scans are queued as the tensors appear, and the answers
// are read when the step has to be judged. Not thread-safe.
#ifndef NANHOUND_TRACER_STEP_LOG_STEP_CHECKS_H_
#define NANHOUND_TRACER_STEP_LOG_STEP_CHECKS_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tracer/record/scanners.h"
#include "tracer/step_log/step_storages.h"
#include "tracer/tape/loss_value.h"

namespace nanhound {

// A tensor that was not finite. It keeps no memory alive.
struct FailedCheck {
  OpContext context;
  Role role;
  uint32_t entry = kNone;  // The check's, in the step log.
  uint32_t index = 0;      // Among the tensors that were queued together.
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  Extent extent;
  c10::Device device = c10::kCPU;
  c10::ScalarType dtype = at::kFloat;
  Census census;
};

class StepChecks {
 public:
  // The pointee must outlive it.
  explicit StepChecks(Scanners* scanners) : scanners_(scanners) {}

  // It passes over all but floats, and takes the values of a sparse tensor.
  // `loss` is for a single real float.
  absl::Status Queue(const OpContext& context,
                     absl::Span<const at::Tensor> tensors, Role role,
                     uint32_t entry = kNone, LossValue loss = nullptr);
  // Until each `loss` is filled. A failure is left for Wait() to find.
  void WaitForLosses();
  // Whether every answer is in. It never waits.
  bool Ready();
  // Among those that are in.
  const std::vector<FailedCheck>& failed() const { return verdict_.failed; }
  // The log has been emptied.
  void ForgetEntries();

  struct Verdict {
    std::vector<FailedCheck> failed;  // In the order of Queue().
    double largest_gradient = 0;
    // By FailedCheck::index.
    std::vector<std::optional<double>> gradient_norms;
  };
  // Of all that was queued since the last call. Aborted if the device was lost.
  absl::StatusOr<Verdict> Wait();

 private:
  // What a FailedCheck has of its own, apart from those queued with it.
  struct Subject {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    Extent extent;
    uint32_t index;
    c10::ScalarType dtype;
  };
  struct Batch {
    OpContext context;
    Role role;
    uint32_t entry = kNone;
    LossValue loss;
    c10::Device device = c10::kCPU;
    std::vector<Subject> subjects;
    std::unique_ptr<PendingScan> scan;
  };

  void TakeOldest();

  Scanners* const scanners_;
  std::deque<Batch> in_flight_;
  Verdict verdict_;
  std::vector<ScanItem> items_;  // Only for its memory.
};

// 0 if none failed, and 1 if they hold only -inf besides finite values. Else it
// tells apart which of the tensors hold what.
uint64_t SignatureOf(absl::Span<const FailedCheck> failed);

// Of these tensors alone. It waits for the device.
absl::StatusOr<std::vector<FailedCheck>> FailuresOf(
    absl::Span<const at::Tensor> tensors, Scanners* scanners);
// Of one tensor, of any dtype; all zero if that is finite. It waits for the
// device.
absl::StatusOr<Census> CensusOf(const at::Tensor& tensor, Scanners* scanners);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_STEP_LOG_STEP_CHECKS_H_
