#include "tracer/tape/storage_version.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <exception>
#include <utility>

#include "proto/base/status_macros.h"
#include "tracer/base/device.h"
#include "tracer/ops/argument_codec.h"
#include "tracer/ops/promoter.h"

namespace nanhound {
namespace {

at::Tensor Bytes(const c10::Storage& storage, int64_t offset, int64_t count) {
  return ViewOf(storage, at::kByte, {count}, {1}, offset);
}

// The operand's view, in a storage where its first byte is at `first_byte`.
at::Tensor ViewAt(const c10::Storage& storage, int64_t first_byte,
                  const Operand& operand) {
  return ViewOf(storage, operand.dtype, operand.sizes(), operand.strides(),
                first_byte / operand.value->region.element_bytes);
}

absl::Status Lost() {
  return absl::DataLossError("it was overwritten or freed with no copy kept");
}

bool IsListOfTensors(const c10::Argument& argument) {
  const auto list = argument.type()->cast<c10::ListType>();
  return list &&
         list->getElementType()->isSubtypeOf(*c10::OptionalType::ofTensor());
}

}  // namespace

size_t HolderCount(const c10::StorageImpl& storage) {
  // A Python object for the storage holds it too, but dies with the last
  // tensor.
  const bool wrapped = storage.pyobj_slot()->load_pyobj() != nullptr;
  return c10::raw::intrusive_ptr::use_count(
             const_cast<c10::StorageImpl*>(&storage)) -
         (wrapped ? 1 : 0);
}

int64_t MemoryLedger::Recount() {
  int64_t largest_shared = 0;
  for (size_t i = 0; i < shared_.size();) {
    StorageVersion* version = shared_[i];
    if (HolderCount(*version->storage_.unsafeGetStorageImpl()) > 1) {
      largest_shared =
          std::max<int64_t>(largest_shared, version->storage_.nbytes());
      ++i;
      continue;
    }
    version->counted_bytes_ = std::max<int64_t>(version->storage_.nbytes(), 1);
    extra_bytes_ += version->counted_bytes_;
    shared_[i] = shared_.back();
    shared_[i]->ledger_index_ = i;
    shared_.pop_back();
  }
  return largest_shared;
}

Shared<Copy> Copy::Allocate(MemoryLedger* ledger, c10::Device device,
                            int64_t bytes) {
  try {
    const c10::DeviceGuard guard(device);
    return MakeShared<Copy>(ledger,
                            c10::Storage(c10::Storage::use_byte_size_t(), bytes,
                                         c10::GetAllocator(device.type())));
  } catch (const std::exception&) {
    return nullptr;
  }
}

Copy::Copy(MemoryLedger* ledger, c10::Storage storage)
    : ledger_(ledger), storage_(std::move(storage)) {
  ledger_->extra_bytes_ += storage_.nbytes();
}

Copy::~Copy() { ledger_->extra_bytes_ -= storage_.nbytes(); }

StorageVersion::StorageVersion(MemoryLedger* ledger, StorageState* state,
                               c10::Storage storage)
    : ledger_(ledger),
      state_(state),
      storage_(std::move(storage)),
      ledger_index_(ledger->shared_.size()) {
  ledger_->shared_.push_back(this);
}

StorageVersion::StorageVersion(MemoryLedger* ledger, Undo undo)
    : ledger_(ledger), undo_(std::move(undo)) {}

StorageVersion::~StorageVersion() {
  if (storage_.unique()) state_->Forget();
  Release();
  // Recursion would overflow the stack on a long run of partial writes.
  Shared<StorageVersion> next = std::move(next_);
  while (next && next.use_count() == 1) next = std::move(next->next_);
}

void StorageVersion::PrefetchHoldings() const {
  Prefetch(undo_.copy);
  if (!storage_) return;
  Prefetch(storage_.unsafeGetStorageImpl(), sizeof(c10::StorageImpl));
  Prefetch(state_, sizeof(StorageState));
}

c10::Storage StorageVersion::Release() {
  if (!storage_) return {};
  if (counted_bytes_ > 0) {
    ledger_->extra_bytes_ -= counted_bytes_;
  } else {
    std::vector<StorageVersion*>& shared = ledger_->shared_;
    shared[ledger_index_] = shared.back();
    shared[ledger_index_]->ledger_index_ = ledger_index_;
    shared.pop_back();
  }
  return std::exchange(storage_, {});
}

Shared<StorageVersion> StorageVersion::Supersede(Undo undo) {
  const bool whole =
      undo.extent.Contains({0, static_cast<int64_t>(storage_.nbytes())});
  auto next = MakeShared<StorageVersion>(ledger_, state_, Release());
  undo_ = std::move(undo);
  if (!whole) next_ = next;
  return next;
}

// Walks from an operand's version to the present, undoing what was written.
class Restorer {
 public:
  Restorer(const Operand& operand, Stream reader)
      : operand_(operand),
        extent_(operand.value->region.extent),
        reader_(reader) {}

  absl::StatusOr<at::Tensor> Restore() {
    std::vector<StorageVersion*> overwritten;
    StorageVersion* version = operand_.version.get();
    while (version != nullptr && !version->storage_ &&
           !version->undo_.extent.Contains(extent_)) {
      if (version->undo_.extent.Overlaps(extent_)) {
        overwritten.push_back(version);
      }
      version = version->next_.get();
    }
    if (version == nullptr) return Lost();
    if (overwritten.empty()) {
      NANHOUND_ASSIGN_OR_RETURN(const at::Tensor bytes,
                                BytesOf(version, extent_, reader_));
      return ViewAt(bytes.storage(), bytes.storage_offset(), operand_);
    }

    const Stream current = CurrentStream(operand_.device);
    if (current != reader_) {
      NANHOUND_RETURN_IF_ERROR(Synchronize(operand_.device, reader_));
    }
    NANHOUND_ASSIGN_OR_RETURN(at::Tensor whole,
                              BytesOf(version, extent_, current));
    whole = whole.clone();
    for (auto it = overwritten.rbegin(); it != overwritten.rend(); ++it) {
      const Extent part{std::max(extent_.begin, (*it)->undo_.extent.begin),
                        std::min(extent_.end, (*it)->undo_.extent.end)};
      NANHOUND_ASSIGN_OR_RETURN(const at::Tensor bytes,
                                BytesOf(*it, part, current));
      whole.narrow(0, part.begin - extent_.begin, part.bytes()).copy_(bytes);
    }
    if (current != reader_) {
      NANHOUND_RETURN_IF_ERROR(Synchronize(operand_.device, current));
    }
    return ViewAt(whole.storage(), 0, operand_);
  }

 private:
  absl::StatusOr<at::Tensor> BytesOf(StorageVersion* version,
                                     const Extent& part, Stream reader) {
    if (const c10::Storage& live = version->storage_) {
      // FSDP frees a storage's memory without any op.
      if (static_cast<int64_t>(live.nbytes()) < part.end) return Lost();
      return Bytes(live, part.begin, part.bytes());
    }
    Undo& undo = version->undo_;
    if (!undo.copy) NANHOUND_RETURN_IF_ERROR(Recompute(version));
    if (undo.stream != reader) {
      NANHOUND_RETURN_IF_ERROR(Synchronize(operand_.device, undo.stream));
    }
    return Bytes(undo.copy->storage(),
                 undo.copy_offset + part.begin - undo.extent.begin,
                 part.bytes());
  }

  absl::Status Recompute(StorageVersion* version) {
    Undo& undo = version->undo_;
    const Shared<Op> op = undo.recipe.lock();
    if (!op) return Lost();
    const Operand& output = op->outputs[undo.recipe_output];
    undo.stream = CurrentStream(output.device);
    if (output.stream != undo.stream) {
      NANHOUND_RETURN_IF_ERROR(Synchronize(output.device, output.stream));
    }
    NANHOUND_ASSIGN_OR_RETURN(const at::Tensor again,
                              Rerun(*op, undo.recipe_output, std::nullopt));
    undo.copy_offset = undo.extent.begin % 16;
    Shared<Copy> copy = Copy::Allocate(version->ledger_, output.device,
                                       undo.copy_offset + undo.extent.bytes());
    if (!copy) return Lost();
    ViewAt(copy->storage(), undo.copy_offset, output).copy_(again);
    undo.copy = std::move(copy);
    return absl::OkStatus();
  }

  const Operand& operand_;
  const Extent extent_;
  const Stream reader_;
};

absl::StatusOr<at::Tensor> Restore(const Operand& operand, Stream stream) {
  if (IsLost(operand.device)) return Lost();
  try {
    if (!operand.value) {
      return at::empty_strided(
          operand.sizes(), operand.strides(),
          at::TensorOptions(operand.device).dtype(operand.dtype));
    }
    NANHOUND_ASSIGN_OR_RETURN(at::Tensor tensor,
                              Restorer(operand, stream).Restore());
    tensor._set_conj(operand.conjugate);
    tensor._set_neg(operand.negative);
    return tensor;
  } catch (const std::exception& error) {
    return absl::UnavailableError(error.what());
  }
}

const void* AddressIfIntact(const Operand& operand) {
  if (IsLost(operand.device) || !operand.version) return nullptr;
  const Extent& extent = operand.value->region.extent;
  if (const c10::Storage& live = operand.version->storage_) {
    if (static_cast<int64_t>(live.nbytes()) < extent.end) return nullptr;
    return static_cast<const char*>(live.data()) + extent.begin;
  }
  const Undo& undo = operand.version->undo_;
  if (!undo.copy || undo.stream != operand.stream ||
      !undo.extent.Contains(extent)) {
    return nullptr;
  }
  return static_cast<const char*>(undo.copy->storage().data()) +
         undo.copy_offset + extent.begin - undo.extent.begin;
}

absl::StatusOr<at::Tensor> Restore(const Operand& operand) {
  return Restore(operand, CurrentStream(operand.device));
}

Stack RebuildArguments(const Op& op, const std::vector<int>& positions,
                       absl::FunctionRef<c10::IValue(const Operand&)> tensor) {
  const auto kept = [&](int position) {
    return positions.empty() || std::find(positions.begin(), positions.end(),
                                          position) != positions.end();
  };
  const auto& schema = op.kind()->info.schema().arguments();
  Stack stack;
  auto input = op.inputs.begin();
  const auto at = [&](size_t slot, int position) {
    return input != op.inputs.end() && input->slot == slot &&
           input->position == position;
  };
  for (size_t slot = 0; slot < op.arguments.size(); ++slot) {
    const c10::IValue& argument = op.arguments[slot];
    if (at(slot, -1)) {
      stack.push_back(tensor(*input++));
    } else if (argument.isInt() && IsListOfTensors(schema[slot])) {
      c10::impl::GenericList list(schema[slot].type()->containedType(0));
      for (int position = 0; position < argument.toInt(); ++position) {
        const Operand* operand = at(slot, position) ? &*input++ : nullptr;
        if (!kept(position)) continue;
        list.push_back(operand ? tensor(*operand) : c10::IValue());
      }
      stack.emplace_back(std::move(list));
    } else if (argument.isList() && !positions.empty()) {
      c10::impl::GenericList list(argument.toList().elementType());
      int position = 0;
      for (const c10::IValue& item : argument.toListRef()) {
        if (kept(position++)) list.push_back(item);
      }
      stack.emplace_back(std::move(list));
    } else {
      stack.push_back(argument);
    }
    while (input != op.inputs.end() && input->slot == slot) ++input;
  }
  return stack;
}

absl::StatusOr<at::Tensor> Rerun(const Op& op, size_t output,
                                 std::optional<c10::ScalarType> dtype) {
  const OpInfo& info = op.kind()->info;
  // Drawing again would move the program's generator, and another library's op
  // might have side effects.
  if (op.random || op.partly_traced || (dtype && HasOnlyHalfKernels(info)) ||
      !(info.is_aten() || info.name().starts_with("torchvision::"))) {
    return absl::FailedPreconditionError("it is not safe to run again");
  }
  const Operand& wanted = op.outputs[output];
  const int position = op.PositionOf(wanted);
  const auto cast = [&](c10::ScalarType from) {
    return dtype && c10::isFloatingType(from) ? *dtype : from;
  };
  try {
    absl::Status status;
    Stack stack = RebuildArguments(
        op, position < 0 ? std::vector<int>() : std::vector{position},
        [&](const Operand& input) {
          const absl::StatusOr<at::Tensor> tensor = Restore(input);
          status.Update(tensor.status());
          return tensor.ok() ? tensor->to(cast(input.dtype)) : at::Tensor();
        });
    NANHOUND_RETURN_IF_ERROR(status);
    if (dtype) MapDtypeArguments(info, cast, &stack);
    CloneWrittenArguments(info, &stack);
    const Stack arguments = stack;
    info.Call(&stack);
    const c10::IValue& result =
        (wanted.in_place ? arguments : stack).at(wanted.slot);
    return result.isTensor() ? result.toTensor()
                             : result.toListRef()
                                   .at(position < 0 ? wanted.position : 0)
                                   .toTensor();
  } catch (const std::exception& error) {
    return absl::UnavailableError(error.what());
  }
}

}  // namespace nanhound
