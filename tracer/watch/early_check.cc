#include "tracer/watch/early_check.h"

#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "tracer/tape/tensor_facts.h"
#include "tracer/watch/rerun_memory.h"

namespace nanhound {

// For a storage that lived at the time of the scan.
bool EarlyCheck::WasScanned(StorageId id, c10::ScalarType dtype) const {
  const LoggedStorage& storage = log_->storages()[id];
  return storage.last_writer < scanned_at_ && storage.dtype == dtype &&
         c10::isFloatingType(dtype) && !storage.detached &&
         (*log_)[storage.last_writer].context.phase == pb::BACKWARD;
}

bool EarlyCheck::Covers(const at::Tensor& gradient) const {
  const StorageId id = WithValuesOf(gradient, [&](const at::Tensor& values) {
    return IsPlain(values) ? log_->storages().Find(StorageOf(values)) : kNone;
  });
  if (id == kNone) return false;
  if (WasScanned(id, gradient.scalar_type())) return true;
  const uint32_t writer = log_->storages()[id].last_writer;
  if (writer == kNone || writer < scanned_at_) return false;
  const LogEntry entry = (*log_)[writer];
  if (!entry.gives_sparse || !entry.context.own.op->spreads) return false;
  const LoggedTensors arguments = log_->ArgumentsOf(writer);
  // A second tensor of floats holds weights, and a product may overflow.
  const auto floats = absl::c_count_if(arguments, [](const auto& argument) {
    return c10::isFloatingType(argument.dtype);
  });
  return floats == 1 && arguments[0].storage != kNone &&
         WasScanned(arguments[0].storage, gradient.scalar_type());
}

void EarlyCheck::BeforeSpread(const OpContext& context) {
  // Several tables mostly take parts of one gradient. If they do not, a scan
  // for each would cost more than the wait.
  if (scanned_at_ != kNone) return;
  scanned_at_ = log_->size();
  if (!was_of_use_) return;
  std::vector<at::Tensor> tensors;
  for (StorageId id = 0; id < log_->storages().size(); ++id) {
    const LoggedStorage& logged = log_->storages()[id];
    if (logged.owner.expired() || !WasScanned(id, logged.dtype)) continue;
    if (const c10::Storage live = logged.Live()) {
      tensors.push_back(ElementsOf(live, logged.dtype));
      scanned_.push_back(id);
    }
  }
  if (!scan_.emplace(scanners_)
           .Queue(context, tensors, {.gradient = true})
           .ok())
    scan_.reset();
}

std::optional<StepChecks::Verdict> EarlyCheck::VerdictOn(
    absl::Span<const at::Tensor> gradients) {
  was_of_use_ = scanned_at_ != kNone &&
                absl::c_all_of(gradients, [&](const at::Tensor& gradient) {
                  return Covers(gradient);
                });
  if (!was_of_use_ || !scan_) return std::nullopt;
  absl::StatusOr<StepChecks::Verdict> verdict = scan_->Wait();
  scan_.reset();
  if (!verdict.ok() || !verdict->failed.empty()) return std::nullopt;
  const auto norms = std::exchange(verdict->gradient_norms, {});
  for (const at::Tensor& gradient : gradients) {
    const bool is_whole = IsPlain(gradient) && CoversStorage(gradient);
    const StorageId id =
        is_whole ? log_->storages().Find(StorageOf(gradient)) : kNone;
    const size_t index = absl::c_lower_bound(scanned_, id) - scanned_.begin();
    verdict->gradient_norms.push_back(
        index < norms.size() && scanned_[index] == id ? norms[index]
                                                      : std::nullopt);
  }
  return *std::move(verdict);
}

void EarlyCheck::Clear() {
  scanned_at_ = kNone;
  scanned_.clear();
  scan_.reset();
}

}  // namespace nanhound
