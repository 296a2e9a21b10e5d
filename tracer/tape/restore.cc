#include "tracer/tape/restore.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include <algorithm>
#include <exception>
#include <utility>

#include "proto/base/status_macros.h"
#include "tracer/base/device.h"
#include "tracer/ops/argument_codec.h"
#include "tracer/ops/promoter.h"
#include "tracer/tape/scan_item.h"
#include "tracer/tape/storage_version.h"

namespace nanhound {
namespace {

// Some of a storage's bytes, each at its place in the storage less `origin`.
struct Bytes {
  at::Tensor Of(const Extent& extent) const {
    return ViewOf(storage, at::kByte, {extent.bytes()}, {1},
                  extent.begin - origin);
  }
  at::Tensor Of(const Operand& operand) const {
    const Region& region = operand.value->region;
    return ViewOf(storage, operand.dtype, operand.sizes(), operand.strides(),
                  (region.extent.begin - origin) / region.element_bytes);
  }

  c10::Storage storage;
  int64_t origin = 0;
  bool pieced_together = false;
};

Bytes BytesOfCopy(const Undo& undo) {
  return {undo.copy->storage(), undo.region.extent.begin - undo.copy_offset};
}

absl::Status Lost() {
  return absl::DataLossError("it was overwritten or freed with no copy kept");
}

bool IsListOfTensors(const c10::Argument& argument) {
  const auto list = argument.type()->cast<c10::ListType>();
  return list &&
         list->getElementType()->isSubtypeOf(*c10::OptionalType::ofTensor());
}

// The first version from this one on whose end changed the region, or else the
// newest. Null if the way there is lost.
StorageVersion* NextToTouch(StorageVersion* version, const Region& region) {
  while (version != nullptr && version->undo() != nullptr &&
         !version->undo()->region.Overlaps(region)) {
    version = version->next();
  }
  return version;
}

// Makes the undo's copy fit to be read on `reader`, by its recipe if need be.
absl::Status Prepare(const StorageVersion& version, c10::Device device,
                     Stream reader) {
  Undo& undo = *version.undo();
  if (!undo.copy) {
    const Shared<Op> op = undo.recipe.lock();
    if (!op) return Lost();
    const Operand& output = op->outputs[undo.recipe_output];
    undo.stream = CurrentStream(device);
    if (output.stream != undo.stream) {
      NANHOUND_RETURN_IF_ERROR(Synchronize(device, output.stream));
    }
    NANHOUND_ASSIGN_OR_RETURN(const at::Tensor again,
                              Rerun(*op, undo.recipe_output, std::nullopt));
    const Extent& extent = undo.region.extent;
    undo.copy_offset = extent.begin % 16;
    Shared<Copy> copy = Copy::Allocate(version.ledger(), device,
                                       undo.copy_offset + extent.bytes());
    if (!copy) return Lost();
    Bytes{copy->storage(), extent.begin - undo.copy_offset}.Of(output).copy_(
        again);
    undo.copy = std::move(copy);
  }
  return undo.stream == reader ? absl::OkStatus()
                               : Synchronize(device, undo.stream);
}

// For the newest version, or one with a dense undo that covers the region.
absl::StatusOr<Bytes> BytesOf(const StorageVersion& version,
                              const Operand& operand, Stream reader) {
  if (version.undo() != nullptr) {
    NANHOUND_RETURN_IF_ERROR(Prepare(version, operand.device, reader));
    return BytesOfCopy(*version.undo());
  }
  c10::Storage live = version.Storage();
  // FSDP frees a storage's memory without any op.
  if (!live ||
      static_cast<int64_t>(live.nbytes()) < operand.value->region.extent.end) {
    return Lost();
  }
  return Bytes{std::move(live)};
}

// Starts from `base`, unless that is null, and undoes the writes, last first.
absl::StatusOr<Bytes> PieceTogether(const Operand& operand,
                                    const StorageVersion* base,
                                    const std::vector<StorageVersion*>& writes,
                                    Stream stream) {
  const Region& region = operand.value->region;
  Extent room = region.extent;
  for (const StorageVersion* write : writes) {
    NANHOUND_RETURN_IF_ERROR(Prepare(*write, operand.device, stream));
    if (write->undo()->selection)
      room = room.Hull(write->undo()->region.extent);
  }
  room.begin -= room.begin % 16;
  const Bytes whole{
      at::empty({room.bytes()},
                at::TensorOptions(operand.device).dtype(at::kByte))
          .storage(),
      room.begin, /*pieced_together=*/true};
  if (base != nullptr) {
    NANHOUND_ASSIGN_OR_RETURN(const Bytes from,
                              BytesOf(*base, operand, stream));
    ViewOfRegion(whole.storage, whole.origin, region)
        .copy_(ViewOfRegion(from.storage, from.origin, region));
  }
  for (auto write = writes.rbegin(); write != writes.rend(); ++write) {
    const Undo& undo = *(*write)->undo();
    if (undo.selection) {
      undo.selection->Scatter(undo.gathered, whole.storage, whole.origin);
      continue;
    }
    const Extent part{std::max(region.extent.begin, undo.region.extent.begin),
                      std::min(region.extent.end, undo.region.extent.end)};
    whole.Of(part).copy_(BytesOfCopy(undo).Of(part));
  }
  return whole;
}

absl::StatusOr<Bytes> BytesAsTheyWere(const Operand& operand, Stream reader) {
  const Region& region = operand.value->region;
  std::vector<StorageVersion*> writes;
  StorageVersion* base = NextToTouch(operand.version.get(), region);
  for (; base != nullptr && base->undo() != nullptr &&
         !base->undo()->Covers(region);
       base = NextToTouch(base->next(), region)) {
    writes.push_back(base);
  }
  if (base == nullptr) return Lost();
  if (base->undo() != nullptr && base->undo()->selection) {
    writes.push_back(std::exchange(base, nullptr));
  }
  if (writes.empty()) return BytesOf(*base, operand, reader);

  const Stream current = CurrentStream(operand.device);
  if (current != reader) {
    NANHOUND_RETURN_IF_ERROR(Synchronize(operand.device, reader));
  }
  return PieceTogether(operand, base, writes, current);
}

// The quick way, which nearly every scan takes. Null if it does not serve.
const char* AddressIfIntact(const Operand& operand) {
  const Region& region = operand.value->region;
  const StorageVersion* version = NextToTouch(operand.version.get(), region);
  if (version == nullptr) return nullptr;
  if (const c10::Storage& live = version->held()) {
    if (static_cast<int64_t>(live.nbytes()) < region.extent.end) return nullptr;
    return static_cast<const char*>(live.data()) + region.extent.begin;
  }
  const Undo* undo = version->undo();
  if (undo == nullptr || !undo->copy || undo->selection ||
      undo->stream != operand.stream || !undo->Covers(region)) {
    return nullptr;
  }
  return static_cast<const char*>(undo->copy->storage().data()) +
         undo->copy_offset + region.extent.begin - undo->region.extent.begin;
}

}  // namespace

absl::StatusOr<at::Tensor> Restore(const Operand& operand) {
  if (IsLost(operand.device)) return Lost();
  try {
    const Stream current = CurrentStream(operand.device);
    if (!operand.value) {
      return at::empty_strided(
          operand.sizes(), operand.strides(),
          at::TensorOptions(operand.device).dtype(operand.dtype));
    }
    NANHOUND_ASSIGN_OR_RETURN(const Bytes bytes,
                              BytesAsTheyWere(operand, current));
    at::Tensor tensor = bytes.Of(operand);
    tensor._set_conj(operand.conjugate);
    tensor._set_neg(operand.negative);
    return tensor;
  } catch (const std::exception& error) {
    return absl::UnavailableError(error.what());
  }
}

const c10::Storage* StorageIfIntact(const Operand& operand) {
  if (!operand.value) return nullptr;
  const StorageVersion* version =
      NextToTouch(operand.version.get(), operand.value->region);
  return version != nullptr && version->held() ? &version->held() : nullptr;
}

absl::StatusOr<Scannable> RestoreForScan(const Operand& operand) {
  if (IsLost(operand.device)) return Lost();
  const Region& region = operand.value->region;
  try {
    if (const char* address = AddressIfIntact(operand)) {
      return Scannable{ScanItemOf(address, region)};
    }
    NANHOUND_ASSIGN_OR_RETURN(const Bytes bytes,
                              BytesAsTheyWere(operand, operand.stream));
    const at::Tensor view = ViewOfRegion(bytes.storage, bytes.origin, region);
    if (!bytes.pieced_together) {
      return Scannable{ScanItemOf(view.const_data_ptr(), region),
                       operand.borrowed ? view : at::Tensor()};
    }
    // A batch of slices must not hold a whole buffer for each.
    const at::Tensor dense = view.contiguous();
    if (const Stream current = CurrentStream(operand.device);
        current != operand.stream) {
      NANHOUND_RETURN_IF_ERROR(Synchronize(operand.device, current));
    }
    return Scannable{ScanItemOf(dense, operand.dtype), dense};
  } catch (const std::exception& error) {
    return absl::UnavailableError(error.what());
  }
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
  if (op.random || op.partly_traced || (dtype && !info.can_change_dtype()) ||
      !info.Has(OpFact::kNoSideEffects)) {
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
