// A recommender's backward pass ends by spreading one small gradient over the
// rows of a sparse one, which takes the device a third of the step. The check
// of the gradients would wait behind that, and the host with it. So just before
// such an op, this scans all that the backward pass has made and still holds.
// If that is finite, so are the gradients that nothing else has written
// since. In any other case it says nothing, and they are checked as usual.
//
// What another stream or an extension's kernel writes later is seen only by
// the check of the weights. Not thread-safe.
#ifndef NANHOUND_TRACER_WATCH_EARLY_CHECK_H_
#define NANHOUND_TRACER_WATCH_EARLY_CHECK_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/types/span.h"
#include "tracer/step_log/step_checks.h"
#include "tracer/step_log/step_log.h"

namespace nanhound {

class EarlyCheck {
 public:
  // The pointees must outlive it.
  EarlyCheck(const StepLog* log, Scanners* scanners)
      : log_(log), scanners_(scanners) {}

  // For an op with OpFact::kSpreads.
  void BeforeSpread(const OpContext& context);
  // Its largest gradient is only a bound, and it may lack norms. Nothing if it
  // cannot tell that all are finite. It may wait for the scan.
  std::optional<StepChecks::Verdict> VerdictOn(
      absl::Span<const at::Tensor> gradients);
  // The log has been emptied.
  void Clear();

 private:
  bool WasScanned(StorageId id, c10::ScalarType dtype) const;
  bool Covers(const at::Tensor& gradient) const;

  const StepLog* const log_;
  Scanners* const scanners_;
  uint32_t scanned_at_ = kNone;  // The entry of the step's first such op.
  // Only if the last step would have had a use for it.
  std::optional<StepChecks> scan_;
  std::vector<StorageId> scanned_;  // In order.
  bool was_of_use_ = false;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_WATCH_EARLY_CHECK_H_
