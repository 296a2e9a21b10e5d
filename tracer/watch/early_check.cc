#include "tracer/watch/early_check.h"

#include <utility>

#include "absl/algorithm/container.h"
#include "tracer/tape/tensor_facts.h"
#include "tracer/watch/rerun_memory.h"

namespace nanhound {
namespace {

// A second tensor of floats holds weights, and a product may overflow.
bool OnlySpreads(const TracedCall& call) {
  int floats = 0;
  for (const c10::IValue& argument : call.arguments) {
    ForEachTensor(argument, [&](const at::Tensor& tensor, int) {
      floats += tensor.is_floating_point() ? 1 : 0;
    });
  }
  return floats == 1;
}

}  // namespace

bool EarlyCheck::IsScanned(StorageId id) const {
  const LoggedStorage& storage = log_->storages()[id];
  return storage.last_writer != kNone && !storage.owner.expired() &&
         c10::isFloatingType(storage.dtype) &&
         (*log_)[storage.last_writer].context.phase == pb::BACKWARD;
}

bool EarlyCheck::Covers(const at::Tensor& tensor) const {
  if (const at::Tensor values = SparseValuesOf(tensor); values.defined()) {
    return absl::c_any_of(spread_, [&](const auto& known) {
      return known._unsafe_get_target() ==
             StorageOf(values).unsafeGetStorageImpl();
    });
  }
  const StorageId id =
      IsPlain(tensor) ? log_->storages().Find(StorageOf(tensor)) : kNone;
  return id != kNone && IsScanned(id) &&
         log_->storages()[id].dtype == tensor.scalar_type();
}

void EarlyCheck::BeforeSpread(const TracedCall& call) {
  // Several tables mostly take parts of one gradient. If they do not, a scan
  // for each would cost more than the wait.
  if (log_size_ != kNone || !spread_.empty()) return;
  log_size_ = log_->size();
  if (!was_of_use_) return;
  std::vector<at::Tensor> tensors;
  for (StorageId id = 0; id < log_->storages().size(); ++id) {
    const LoggedStorage& logged = log_->storages()[id];
    if (const c10::Storage live =
            IsScanned(id) ? logged.Live() : c10::Storage())
      tensors.push_back(ElementsOf(live, logged.dtype));
  }
  if (!scan_.emplace(scanners_)
           .Queue(call.context, tensors, {.gradient = true})
           .ok())
    scan_.reset();
}

void EarlyCheck::Follow(const TracedCall& call, Arguments results) {
  bool holds = log_->size() == log_size_ && !call.kind().info.may_write();
  if (holds && call.kind().spreads) {
    const at::Tensor values = SparseValuesOf(results[0].toTensor());
    holds = values.defined() && OnlySpreads(call) &&
            Covers(call.arguments[0].toTensor());
    if (holds) spread_.push_back(StorageOf(values).getWeakStorageImpl());
  }
  if (!holds) log_size_ = kNone;
}

std::optional<double> EarlyCheck::BoundOf(
    absl::Span<const at::Tensor> gradients) {
  was_of_use_ = log_size_ == log_->size() &&
                absl::c_all_of(gradients, [&](const at::Tensor& gradient) {
                  return Covers(gradient);
                });
  if (!was_of_use_ || !scan_) return std::nullopt;
  const absl::StatusOr<StepChecks::Verdict> verdict = scan_->Wait();
  scan_.reset();
  if (!verdict.ok() || !verdict->failed.empty()) return std::nullopt;
  return verdict->largest_gradient;
}

void EarlyCheck::Clear() {
  log_size_ = kNone;
  scan_.reset();
  spread_.clear();
}

}  // namespace nanhound
