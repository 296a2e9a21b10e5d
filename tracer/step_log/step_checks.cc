#include "tracer/step_log/step_checks.h"

#include <algorithm>
#include <utility>

#include "absl/hash/hash.h"
#include "proto/base/status_macros.h"
#include "tracer/record/scan_queue.h"
#include "tracer/tape/scan_item.h"
#include "tracer/tape/tensor_facts.h"

namespace nanhound {
namespace {

// A program that fails every check and never ends a step must not pile them up.
constexpr size_t kMaxFailedChecks = 4096;

}  // namespace

absl::Status StepChecks::Queue(const OpContext& context,
                               absl::Span<const at::Tensor> tensors, Role role,
                               uint32_t entry) {
  const DefaultStreamScope no_external_stream;
  Ready();
  Batch batch;
  std::vector<ScanItem> items;
  const auto submit = [&]() -> absl::Status {
    if (items.empty()) return absl::OkStatus();
    const c10::Device device = batch.subjects.front().device;
    NANHOUND_ASSIGN_OR_RETURN(Scanner * scanner, scanners_->For(device));
    NANHOUND_ASSIGN_OR_RETURN(batch.scan,
                              scanner->Scan(items, CurrentStream(device)));
    in_flight_.push_back(std::exchange(batch, {}));
    items.clear();
    return absl::OkStatus();
  };
  items.reserve(tensors.size());
  batch.subjects.reserve(tensors.size());
  for (uint32_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor tensor =
        tensors[i].is_sparse() ? tensors[i]._values() : tensors[i];
    const std::optional<Region> region = TracedRegionOf(tensor);
    if (!region || !FormatOf(tensor.scalar_type())) continue;
    if (!items.empty() && tensor.device() != batch.subjects.front().device) {
      NANHOUND_RETURN_IF_ERROR(submit());
    }
    const c10::Storage& storage = StorageOf(tensor);
    items.push_back(ScanItemOf(
        static_cast<const char*>(storage.data()) + region->extent.begin,
        *region));
    items.back().wants_squares = role.gradient;
    batch.subjects.push_back({context, role, entry, i,
                              storage.getWeakStorageImpl(), region->extent,
                              tensor.device(), tensor.scalar_type()});
  }
  return submit();
}

void StepChecks::TakeOldest() {
  Batch& batch = in_flight_.front();
  const std::vector<Census>& answer = batch.scan->answer();
  for (size_t i = 0; i < answer.size(); ++i) {
    FailedCheck& subject = batch.subjects[i];
    if (subject.role.gradient) {
      verdict_.largest_gradient =
          std::max(verdict_.largest_gradient, answer[i].max_abs);
      verdict_.gradient_norms.resize(subject.index + 1);
      verdict_.gradient_norms.back() = NormOf(answer[i]);
    }
    // A model's output may well hold a mask.
    const bool passes = subject.role.type == pb::Damage::MODULE_OUTPUT
                            ? answer[i].nan == 0
                            : answer[i].clean();
    if (passes || verdict_.failed.size() >= kMaxFailedChecks) continue;
    subject.census = answer[i];
    verdict_.failed.push_back(std::move(subject));
  }
  in_flight_.pop_front();
}

bool StepChecks::Ready() {
  while (!in_flight_.empty() && in_flight_.front().scan->Ready()) TakeOldest();
  return in_flight_.empty();
}

void StepChecks::ForgetEntries() {
  for (FailedCheck& check : verdict_.failed) check.entry = kNone;
  for (Batch& batch : in_flight_) {
    for (FailedCheck& subject : batch.subjects) subject.entry = kNone;
  }
}

absl::StatusOr<StepChecks::Verdict> StepChecks::Wait() {
  while (!in_flight_.empty()) {
    const absl::Status status = in_flight_.front().scan->Wait(kScanPatience);
    if (!status.ok()) {
      in_flight_.clear();
      return status;
    }
    TakeOldest();
  }
  return std::exchange(verdict_, {});
}

uint64_t SignatureOf(absl::Span<const FailedCheck> failed) {
  uint64_t signature = 0;
  bool only_masks = true;
  for (const FailedCheck& check : failed) {
    const Census& census = check.census;
    only_masks &= census.nan == 0 && census.pos_inf == 0;
    signature = only_masks
                    ? 1
                    : absl::HashOf(signature, check.index, census.nan > 0) | 2;
  }
  return signature;
}

absl::StatusOr<Census> CensusOf(const at::Tensor& tensor, Scanners* scanners) {
  StepChecks checks(scanners);
  NANHOUND_RETURN_IF_ERROR(checks.Queue({}, {tensor}, {}));
  NANHOUND_ASSIGN_OR_RETURN(const StepChecks::Verdict verdict, checks.Wait());
  return verdict.failed.empty() ? Census() : verdict.failed.front().census;
}

}  // namespace nanhound
