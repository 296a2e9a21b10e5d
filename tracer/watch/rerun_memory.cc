#include "tracer/watch/rerun_memory.h"

#include <ATen/ops/empty_strided.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <utility>

#include "absl/algorithm/container.h"
#include "tracer/ops/argument_codec.h"
#include "tracer/site/launch_log.h"
#include "tracer/tape/tensor_facts.h"

namespace nanhound {
namespace {

// An op may write a counter or a running statistic that its schema calls
// constant, so the rerun gets copies of all small inputs.
constexpr int64_t kLargestInputToCopy = 64 << 10;
constexpr int64_t kLeastBytesToSpill = 1 << 30;

c10::Storage ZeroStorage(c10::Device device, int64_t bytes) {
  return at::zeros({bytes}, at::device(device).dtype(at::kByte)).storage();
}

Extent AddressesOf(const LoggedStorage& logged) {
  const int64_t begin =
      reinterpret_cast<int64_t>(logged.address) + logged.begin;
  return {begin, begin + logged.bytes};
}

}  // namespace

at::Tensor ElementsOf(const c10::Storage& storage, c10::ScalarType dtype) {
  const auto count =
      static_cast<int64_t>(storage.nbytes() / c10::elementSize(dtype));
  return ViewOf(storage, dtype, {count}, {1}, 0);
}

RerunMemory::RerunMemory(const StepLog& log, uint32_t end, Tracer* tracer)
    : log_(log), tracer_(tracer), slots_(log.storages().size()) {
  for (uint32_t entry = 0; entry < end; ++entry) {
    ForEachStored(log, entry, [&](const LoggedTensor& tensor) {
      slots_[tensor.storage].last_use = entry;
      slots_[tensor.storage].written |= tensor.written;
    });
  }
}

void RerunMemory::Fill(const LoggedTensor& logged, Slot& slot) {
  const LoggedStorage& source = log_.storages()[logged.storage];
  const c10::Storage programs = source.Live();
  if (source.input) {
    slot.storage = log_.storages().Restore(
        logged.storage, slot.written || source.bytes <= kLargestInputToCopy);
    lacked_input_ |= !slot.storage;
    slot.lost = !slot.storage && !source.input->only_a_target;
    if (slot.lost) return;
    slot.is_programs =
        slot.storage && programs && slot.storage.is_alias_of(programs);
  }
  if (!slot.storage) slot.storage = ZeroStorage(source.device, source.bytes);
  if (source.allocation != kNone) {
    tracer_->NoteAllocation(log_.allocation(source.allocation).context,
                            {ElementsOf(slot.storage, logged.dtype)});
    if (source.input && source.input->read_at != 0)
      RepeatLaunch(logged.storage);
  } else if (programs && !slot.is_programs) {
    tracer_->HandOver(programs, slot.storage);
  }
  tracer_->NoteTwin(source.owner._unsafe_get_target(), source.begin,
                    slot.storage);
}

// A rerun cannot launch an extension's kernel, and takes its result as it was.
// But it can show the tracer that launch, so that the kernel gets the blame.
void RerunMemory::RepeatLaunch(StorageId filled) {
  const LoggedStorage& source = log_.storages()[filled];
  std::optional<ForeignLaunch> launch = LaunchLog::Get().LastToTouch(
      AddressesOf(source), log_.allocation(source.allocation).sequence,
      source.input->read_at);
  if (!launch) return;
  for (int64_t& pointer : launch->pointers)
    pointer = AddressInRerun(pointer, filled);
  LaunchLog::Get().Repeat(*std::move(launch));
}

// 0 if the rerun does not have what lay there.
int64_t RerunMemory::AddressInRerun(int64_t address, StorageId filled) const {
  const auto holds = [&](StorageId id) {
    return AddressesOf(log_.storages()[id]).Contains({address, address + 1});
  };
  // Of the storages that have lain there, it is the last that the rerun has
  // met.
  StorageId id = holds(filled) ? filled : kNone;
  for (StorageId other = slots_.size(); id == kNone && other-- > 0;) {
    if ((slots_[other].storage || slots_[other].retired) && holds(other))
      id = other;
  }
  if (id == kNone) return 0;
  const Slot& slot = slots_[id];
  const c10::Storage storage =
      slot.retired ? c10::Storage(slot.retired->lock()) : slot.storage;
  return storage ? reinterpret_cast<int64_t>(storage.data()) + address -
                       AddressesOf(log_.storages()[id]).begin
                 : 0;
}

void RerunMemory::Move(Slot& slot, c10::Device device, int64_t bytes) {
  const at::Tensor from = ElementsOf(slot.storage, at::kByte);
  c10::Storage moved = ZeroStorage(device, std::max(bytes, from.numel()));
  ElementsOf(moved, at::kByte).narrow(0, 0, from.numel()).copy_(from);
  tracer_->HandOver(slot.storage, moved);
  slot.storage = std::move(moved);
}

at::Tensor RerunMemory::Get(const LoggedTensor& logged) {
  if (logged.storage == kNone) return Zeros(logged);
  Slot& slot = slots_[logged.storage];
  if (!slot.storage && !slot.lost) Fill(logged, slot);
  if (slot.lost) return {};
  // It may have been spilt, or the program may have resized it.
  const Region region =
      Region::Of(log_.SizesOf(logged), log_.StridesOf(logged), logged.offset,
                 c10::elementSize(logged.dtype), 0);
  if (slot.storage.device() != logged.device ||
      region.extent.end > static_cast<int64_t>(slot.storage.nbytes())) {
    Move(slot, logged.device, region.extent.end);
  }
  at::Tensor tensor = ViewOf(slot.storage, logged.dtype, log_.SizesOf(logged),
                             log_.StridesOf(logged), logged.offset);
  tensor._set_conj(logged.conjugate);
  tensor._set_neg(logged.negative);
  return tensor;
}

at::Tensor RerunMemory::Zeros(const LoggedTensor& logged) const {
  at::Tensor zeros =
      at::empty_strided(log_.SizesOf(logged), log_.StridesOf(logged),
                        at::device(logged.device).dtype(logged.dtype));
  ElementsOf(zeros.storage(), at::kByte).zero_();
  return zeros;
}

bool RerunMemory::Put(const LoggedTensor& logged, const at::Tensor& result) {
  if (!IsPlain(result) || result.scalar_type() != logged.dtype ||
      result.sizes() != log_.SizesOf(logged)) {
    return false;
  }
  if (!logged.written) return true;
  Slot& slot = slots_[logged.storage];
  // Any stride will do for a dimension of one element.
  bool same = result.storage_offset() == logged.offset;
  for (int64_t dim = 0; dim < result.dim(); ++dim) {
    same &= result.size(dim) == 1 ||
            result.stride(dim) == log_.StridesOf(logged)[dim];
  }
  if (!same) return false;
  slot.storage = result.storage();
  tracer_->NoteTwin(log_.storages()[logged.storage].owner._unsafe_get_target(),
                    0, slot.storage);
  return true;
}

void RerunMemory::LoseWritesOf(uint32_t entry) {
  ForEachStored(log_, entry, [&](const LoggedTensor& tensor) {
    if (!tensor.written) return;
    slots_[tensor.storage].storage = {};
    slots_[tensor.storage].lost = true;
  });
}

void RerunMemory::Retire(
    uint32_t entry,
    absl::FunctionRef<void(StorageId, const c10::Storage&)> visit) {
  ForEachStored(log_, entry, [&](const LoggedTensor& tensor) {
    Slot& slot = slots_[tensor.storage];
    if (slot.last_use != entry || !slot.storage) return;
    const c10::Storage storage = std::exchange(slot.storage, {});
    slot.retired = storage.getWeakStorageImpl();
    if (!slot.is_programs && storage.device() == tensor.device)
      visit(tensor.storage, storage);
  });
}

bool RerunMemory::Spill(uint32_t entry) {
  std::vector<Slot*> movable;
  std::vector<bool> in_use(slots_.size());
  ForEachStored(log_, entry,
                [&](const LoggedTensor& t) { in_use[t.storage] = true; });
  for (StorageId id = 0; id < slots_.size(); ++id) {
    Slot& slot = slots_[id];
    if (slot.storage && !slot.storage.device().is_cpu() && !slot.is_programs &&
        !in_use[id]) {
      movable.push_back(&slot);
    }
  }
  // The first layers' activations are the last that the backward pass reads.
  absl::c_sort(movable, [](const Slot* a, const Slot* b) {
    return a->last_use > b->last_use;
  });
  int64_t moved = 0;
  for (auto slot = movable.begin();
       slot != movable.end() && moved < kLeastBytesToSpill; ++slot) {
    moved += (*slot)->storage.nbytes();
    Move(**slot, c10::kCPU, 0);
  }
  return moved > 0;
}

}  // namespace nanhound
