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

void ReadLoss(const std::vector<Census>& answer, std::atomic<double>& loss) {
  if (answer[0].clean())
    loss = answer[0].max_abs * (IsNegative(answer[1]) ? -1 : 1);
}

}  // namespace

absl::Status StepChecks::Queue(const OpContext& context,
                               absl::Span<const at::Tensor> tensors, Role role,
                               uint32_t entry, LossValue loss) {
  if (tensors.empty()) return absl::OkStatus();
  const DefaultStreamScope no_external_stream;
  Ready();
  Batch batch{context, role, entry, std::move(loss)};
  const auto submit = [&]() -> absl::Status {
    if (items_.empty()) return absl::OkStatus();
    NANHOUND_ASSIGN_OR_RETURN(Scanner * scanner, scanners_->For(batch.device));
    NANHOUND_ASSIGN_OR_RETURN(
        batch.scan, scanner->Scan(items_, CurrentStream(batch.device)));
    in_flight_.push_back(std::exchange(batch, {context, role, entry}));
    items_.clear();
    return absl::OkStatus();
  };
  items_.clear();
  batch.subjects.reserve(tensors.size());
  for (uint32_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor values = SparseValuesOf(tensors[i]);
    const at::Tensor& tensor = values.defined() ? values : tensors[i];
    const std::optional<Region> region = TracedRegionOf(tensor);
    if (!region || !FormatOf(tensor.scalar_type())) continue;
    if (tensor.device() != batch.device) NANHOUND_RETURN_IF_ERROR(submit());
    batch.device = tensor.device();
    const c10::Storage& storage = StorageOf(tensor);
    items_.push_back(ScanItemOf(storage, *region));
    items_.back().wants_squares = role.gradient;
    if (batch.loss)
      items_.push_back(SignItemOf(items_.back(), tensor.element_size()));
    batch.subjects.push_back({storage.getWeakStorageImpl(), region->extent, i,
                              tensor.scalar_type()});
  }
  return submit();
}

void StepChecks::TakeOldest() {
  Batch& batch = in_flight_.front();
  const std::vector<Census>& answer = batch.scan->answer();
  if (batch.role.gradient)
    verdict_.gradient_norms.resize(batch.subjects.back().index + 1);
  if (batch.loss) ReadLoss(answer, *batch.loss);
  for (size_t i = 0; i < batch.subjects.size(); ++i) {
    Subject& subject = batch.subjects[i];
    if (batch.role.gradient) {
      verdict_.largest_gradient =
          std::max(verdict_.largest_gradient, answer[i].max_abs);
      verdict_.gradient_norms[subject.index] = NormOf(answer[i]);
    }
    // A model's output may well hold a mask.
    const bool passes = batch.role.type == pb::Damage::MODULE_OUTPUT
                            ? answer[i].nan == 0
                            : answer[i].clean();
    if (passes || verdict_.failed.size() >= kMaxFailedChecks) continue;
    verdict_.failed.push_back({batch.context, batch.role, batch.entry,
                               subject.index, std::move(subject.storage),
                               subject.extent, batch.device, subject.dtype,
                               answer[i]});
  }
  in_flight_.pop_front();
}

bool StepChecks::Ready() {
  while (!in_flight_.empty() && in_flight_.front().scan->Ready()) TakeOldest();
  return in_flight_.empty();
}

void StepChecks::WaitForLosses() {
  for (const Batch& batch : in_flight_) {
    if (!batch.loss) continue;
    if (!batch.scan->Wait(kScanPatience).ok()) return;
    ReadLoss(batch.scan->answer(), *batch.loss);
  }
}

void StepChecks::ForgetEntries() {
  for (FailedCheck& check : verdict_.failed) check.entry = kNone;
  for (Batch& batch : in_flight_) batch.entry = kNone;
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

absl::StatusOr<std::vector<FailedCheck>> FailuresOf(
    absl::Span<const at::Tensor> tensors, Scanners* scanners) {
  StepChecks checks(scanners);
  NANHOUND_RETURN_IF_ERROR(checks.Queue({}, tensors, {}));
  NANHOUND_ASSIGN_OR_RETURN(StepChecks::Verdict verdict, checks.Wait());
  return std::move(verdict.failed);
}

absl::StatusOr<Census> CensusOf(const at::Tensor& tensor, Scanners* scanners) {
  if (!FormatOf(tensor.scalar_type())) return Census();
  NANHOUND_ASSIGN_OR_RETURN(const std::vector<FailedCheck> failed,
                            FailuresOf({&tensor, 1}, scanners));
  return failed.empty() ? Census() : failed.front().census;
}

}  // namespace nanhound
