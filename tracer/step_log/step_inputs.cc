// How StepStorages keeps a step's inputs as they were, within its budget.
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <exception>
#include <utility>

#include "tracer/ops/argument_codec.h"
#include "tracer/site/launch_log.h"
#include "tracer/step_log/step_storages.h"

namespace nanhound {
namespace {

// One copy of so small a share of the budget is quicker than several gathers.
constexpr int64_t kBudgetPerSmallStorage = 64;
constexpr int64_t kLargestBatchToCopy = 1 << 20;
constexpr size_t kMaxGathers = 4096;
constexpr int64_t kLargestStatistic = 64 << 10;

Extent ExtentOfAll(const c10::Storage& storage) {
  return {0, static_cast<int64_t>(storage.nbytes())};
}

c10::Storage NewStorage(c10::Device device, int64_t bytes) {
  const c10::DeviceGuard guard(device);
  return {c10::Storage::use_byte_size_t(), bytes, AllocatorOf(device),
          /*resizable=*/true};
}

at::Tensor BytesOf(const c10::Storage& storage) {
  return ViewOf(storage, at::kByte, {ExtentOfAll(storage).end}, {1}, 0);
}

}  // namespace

bool StepStorages::CannotHold(const c10::Storage& storage) const {
  return IsBorrowed(storage) || host_->MustNotHold(storage);
}

StepInput& StepStorages::MakeInput(StorageId id) {
  if (spare_inputs_.empty())
    spare_inputs_.push_back(std::make_unique<StepInput>());
  storages_[id].input = std::move(spare_inputs_.back());
  spare_inputs_.pop_back();
  inputs_.push_back(id);
  return *storages_[id].input;
}

void StepStorages::Keep(StorageId id, const c10::Storage& storage) {
  LoggedStorage& logged = storages_[id];
  logged.unwritten = false;
  MakeInput(id);
  if (only_refers_) return;
  if (!CannotHold(storage)) {
    logged.input->held = storage;
    held_since_shrink_ +=
        static_cast<double>(logged.bytes) / BudgetOn(logged.device);
  } else if (BorrowedMemory::CanReferTo(storage)) {
    logged.input->borrowed.emplace(storage);
  }
}

[[gnu::noinline]] std::optional<StepStorages::Place> StepStorages::ReadFirst(
    const at::Tensor& tensor, StorageId id, const OpInfo* op, size_t slot) {
  const c10::Storage& storage = StorageOf(tensor);
  if (!only_refers_ && CannotHold(storage))
    return ReadBorrowed(tensor, id, op, slot);
  const bool is_filled_outside = id != kNone && storage.device().is_cuda();
  if (id == kNone) id = AddFindable(storage);
  Keep(id, storage);
  storages_[id].input->read = true;
  if (is_filled_outside) {
    storages_[id].input->read_at = NextSequenceNumber();
    host_->NoteFilledOutside(storage.device());
  }
  return Place{id, tensor.storage_offset()};
}

std::optional<StepStorages::Place> StepStorages::ReadBorrowed(
    const at::Tensor& tensor, StorageId known, const OpInfo* op, size_t slot) {
  const c10::Storage& storage = StorageOf(tensor);
  const std::optional<Region> region = TracedRegionOf(tensor);
  if (!region) return std::nullopt;
  const Extent& extent = region->extent;
  const bool is_weight =
      host_->RoleOf(storage, extent).type != pb::Damage::NONE;
  // A batch is dropped once it is on the GPU, so that copy is the input
  // instead.
  if (!is_weight && op != nullptr && op->Has(OpFact::kCopies) &&
      extent.bytes() > kLargestBatchToCopy) {
    return std::nullopt;
  }
  if (extent.bytes() <=
      BorrowedMemory::MostToCopy(storage, is_weight, op, slot)) {
    // It may be refilled before the next read, so each read gets a copy.
    const StorageId id = Add(storage);
    LoggedStorage& part = storages_[id];
    part.begin = extent.begin;
    part.bytes = extent.bytes();
    part.detached = true;
    part.allocation = known == kNone ? kNone : storages_[known].allocation;
    MakeInput(id).read = true;
    QueueCopy(part, storage, extent);
    SubmitCopies();
    return Place{id, 0};
  }
  if (known == kNone) known = AddFindable(storage);
  Keep(known, storage);
  storages_[known].input->read = true;
  return Place{known, tensor.storage_offset()};
}

// A model may have hundreds, and a launch for each would cost more than logging
// its ops does. So all are copied as the first is about to change.
void StepStorages::CopyStatistics() {
  for (Statistic& statistic : std::exchange(statistics_, {})) {
    const c10::Storage storage(statistic.owner.lock());
    if (!storage || Find(storage) != kNone || CannotHold(storage)) continue;
    const StorageId id = AddFindable(storage);
    Keep(id, storage);
    StepInput& input = *storages_[id].input;
    input.read = true;
    if (statistic.copy.unique() &&
        statistic.copy.device() == storage.device() &&
        statistic.copy.nbytes() == storage.nbytes()) {
      input.copy = std::move(statistic.copy);
    }
    CopyWhole(storages_[id], storage);
    input.may_be_statistic = true;
  }
}

void StepStorages::BeforeWrite(const at::Tensor& tensor, bool reads,
                               bool accumulates,
                               std::shared_ptr<const Selection> rows) {
  const c10::Storage& storage = StorageOf(tensor);
  if (!statistics_.empty() && statistics_[0].owner._unsafe_get_target() ==
                                  storage.unsafeGetStorageImpl()) {
    CopyStatistics();
  }
  StorageId id = Find(storage);
  if (reads && (id == kNone || storages_[id].unwritten)) {
    if (id == kNone) id = AddFindable(storage);
    Keep(id, storage);
    storages_[id].input->only_a_target = accumulates;
  }
  if (id == kNone || !storages_[id].input) return;
  LoggedStorage& logged = storages_[id];
  StepInput& input = *logged.input;
  input.read |= reads;
  input.is_statistic |= input.may_be_statistic;
  if (!input.read || !(input.held || input.borrowed)) return;
  input.is_statistic =
      logged.bytes <= kLargestStatistic &&
      host_->RoleOf(storage, ExtentOfAll(storage)).type == pb::Damage::BUFFER;
  const std::optional<Region> region = TracedRegionOf(tensor);
  if (!region) return;
  if (!rows) rows = std::make_shared<Selection>(*region);
  if (!input.held || rows->bytes() * 2 >= logged.bytes ||
      logged.bytes <= BudgetOn(logged.device) / kBudgetPerSmallStorage ||
      input.overwritten.size() >= kMaxGathers) {
    return CopyWhole(logged, storage);
  }
  if (!Charge(logged, rows->bytes())) return;
  try {
    input.overwritten.push_back(
        {rows, rows->Gather(storage,
                            scanners_->For(logged.device).value_or(nullptr))});
  } catch (const std::exception&) {
    Lose(logged);
  }
}

bool StepStorages::Charge(LoggedStorage& logged, int64_t bytes) {
  int64_t& copied = copied_bytes_[SlotOf(logged.device)];
  const int64_t budget = BudgetOn(logged.device);
  // Large copies, as of a moving average of the weights, leave room for small.
  const bool small = bytes <= budget / kBudgetPerSmallStorage;
  if (copied + bytes > (small ? budget : budget / 2)) {
    Lose(logged);
    return false;
  }
  copied += bytes;
  logged.input->copied_bytes += bytes;
  held_since_shrink_ += static_cast<double>(bytes) / budget;
  return true;
}

void StepStorages::CopyWhole(LoggedStorage& logged,
                             const c10::Storage& storage) {
  if (!QueueCopy(logged, storage, ExtentOfAll(storage))) return;
  logged.input->held = {};
  logged.input->borrowed.reset();
}

bool StepStorages::QueueCopy(LoggedStorage& logged, const c10::Storage& storage,
                             const Extent& extent) {
  if (!Charge(logged, extent.bytes())) return false;
  try {
    if (!logged.input->copy)
      logged.input->copy = NewStorage(logged.device, extent.bytes());
  } catch (const std::exception&) {
    Lose(logged);
    return false;
  }
  if (logged.device != device_of_copies_) SubmitCopies();
  device_of_copies_ = logged.device;
  copies_.push_back({logged.input->copy.mutable_data(),
                     static_cast<const char*>(storage.data()) + extent.begin,
                     static_cast<uint64_t>(extent.bytes())});
  return true;
}

void StepStorages::SubmitCopies() {
  if (copies_.empty()) return;
  const DefaultStreamScope no_external_stream;
  const absl::StatusOr<Scanner*> scanner = scanners_->For(device_of_copies_);
  const bool queued =
      scanner.ok() &&
      (*scanner)->Copy(copies_, CurrentStream(device_of_copies_)).ok();
  copies_.clear();
  if (!queued) LoseAll();
}

c10::Storage StepStorages::Restore(StorageId id, bool writable) const {
  const LoggedStorage& logged = storages_[id];
  const StepInput& input = *logged.input;
  c10::Storage base = input.copy       ? input.copy
                      : input.borrowed ? input.borrowed->IfUnchanged()
                                       : input.held;
  // A resize from C++, as FSDP's, is not seen.
  if (!base || (!input.copy && ExtentOfAll(base).end < logged.bytes)) return {};
  if (!writable && input.overwritten.empty()) return base;
  c10::Storage restored = NewStorage(logged.device, base.nbytes());
  BytesOf(restored).copy_(BytesOf(base));
  for (auto it = input.overwritten.rbegin(); it != input.overwritten.rend();
       ++it) {
    it->where->Scatter(it->elements, restored, 0);
  }
  return restored;
}

void StepStorages::Lose(LoggedStorage& logged) {
  // A queued copy may be about to fill what is freed here.
  SubmitCopies();
  StepInput& input = *logged.input;
  copied_bytes_[SlotOf(logged.device)] -= input.copied_bytes;
  input = {.read = true, .only_a_target = input.only_a_target};
}

[[gnu::noinline]] bool StepStorages::Shrink(double share) {
  held_since_shrink_ = 0;
  ops_since_shrink_ = 0;
  if (share < 1) statistics_.clear();
  std::array<int64_t, kDeviceSlots> kept = {};
  bool freed = false;
  for (auto id = inputs_.rbegin(); id != inputs_.rend(); ++id) {
    LoggedStorage& logged = storages_[*id];
    if (!logged.input) continue;
    const c10::Storage& held = logged.input->held;
    const bool only_here =
        held && HolderCount(*held.unsafeGetStorageImpl()) == 1;
    const int64_t bytes =
        logged.input->copied_bytes + (only_here ? logged.bytes : 0);
    int64_t& total = kept[SlotOf(logged.device)];
    if (bytes == 0 || total + bytes <= share * BudgetOn(logged.device)) {
      total += bytes;
    } else {
      freed = true;
      Lose(logged);
    }
  }
  return freed;
}

void StepStorages::KeepInputs() {
  for (const StorageId id : inputs_) {
    LoggedStorage& logged = storages_[id];
    const c10::Storage storage = logged.Live();
    if (!logged.input || !storage || ExtentOfAll(storage).end < logged.bytes)
      continue;
    logged.input->held = storage;
    if (logged.last_writer != kNone) CopyWhole(logged, storage);
  }
  SubmitCopies();
}

void StepStorages::LoseAll() {
  for (const StorageId id : inputs_) {
    if (storages_[id].input) Lose(storages_[id]);
  }
}

}  // namespace nanhound
