#include "tracer/step_log/step_log.h"

#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"
#include "tracer/tape/tensor_facts.h"

namespace nanhound {
namespace {

// FSDP frees a storage under its tensors.
bool HasElements(const at::Tensor& plain) {
  return plain.numel() > 0 && StorageOf(plain).nbytes() > 0;
}

// Calls `visit(tensor, slot, access)` for each plain argument with elements.
template <typename Visit>
void ForEachUse(const TracedCall& call, Visit&& visit) {
  for (size_t slot = 0; slot < call.arguments.size(); ++slot) {
    ForEachTensor(call.arguments[slot], [&](const at::Tensor& tensor, int) {
      if (!IsPlain(tensor) || !HasElements(tensor)) return;
      visit(tensor, slot, call.kind().info.AccessTo(slot, call.arguments));
    });
  }
}

bool IsInteger(c10::ScalarType dtype) {
  return c10::isIntegralType(dtype, /*includeBool=*/false);
}

}  // namespace

StepLog::StepLog(StepStorages::Host* host, Scanners* scanners)
    : placeholder_(at::Tensor(at::detail::make_tensor<c10::TensorImpl>(
          c10::DispatchKeySet(c10::DispatchKey::CPU),
          caffe2::TypeMeta::Make<float>(), c10::Device(c10::kCPU)))),
      storages_(host, scanners) {}

void StepLog::BeforeWrites(const TracedCall& call) {
  const OpTraits& kind = call.kind();
  const bool accumulates = kind.adds && call.context.phase == pb::BACKWARD;
  // An op may read through one argument what it writes through another.
  absl::flat_hash_set<const c10::StorageImpl*> read;
  const auto is_read = [&](const at::Tensor& written) {
    if (read.empty()) {
      ForEachUse(call, [&](const at::Tensor& tensor, size_t, Access access) {
        if (access.reads) read.insert(StorageOf(tensor).unsafeGetStorageImpl());
      });
    }
    return read.contains(StorageOf(written).unsafeGetStorageImpl());
  };
  ForEachUse(call, [&](const at::Tensor& tensor, size_t slot, Access access) {
    if (!access.writes) return;
    const StorageId id = storages_.Find(StorageOf(tensor));
    if (id != kNone && !storages_[id].input && !storages_[id].unwritten) return;
    const bool has_rows = slot == 0 && call.arguments[0].isTensor();
    storages_.BeforeWrite(
        tensor, access.reads || is_read(tensor), accumulates,
        has_rows ? Selection::OfRowsWrittenBy(kind.info, call.arguments)
                 : nullptr);
  });
  storages_.SubmitCopies();
}

void StepLog::Begin(LogEntry entry) {
  entry.values = values_.size();
  entry.arguments = entry.results = tensors_.size();
  entries_.push_back(entry);
}

void StepLog::Abandon() {
  values_.resize(entries_.back().values);
  tensors_.resize(entries_.back().arguments);
  entries_.pop_back();
}

LoggedTensor& StepLog::AddLayout(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const c10::IntArrayRef sizes = impl.sizes();
  const c10::IntArrayRef strides = impl.strides();
  tensors_.push_back({.offset = impl.storage_offset(),
                      .dims = static_cast<uint32_t>(dims_.size()),
                      .device = impl.device(),
                      .dtype = tensor.scalar_type(),
                      .rank = static_cast<uint8_t>(sizes.size()),
                      .conjugate = impl.is_conj(),
                      .negative = impl.is_neg()});
  for (const int64_t size : sizes) dims_.push_back(size);
  for (const int64_t stride : strides) dims_.push_back(stride);
  return tensors_.back();
}

bool StepLog::AddArgument(const at::Tensor& tensor, Access access,
                          const OpInfo* op, size_t slot) {
  if (!IsPlain(tensor)) return false;
  LoggedTensor& logged = AddLayout(tensor);
  if (!HasElements(tensor)) return true;
  if (access.reads) {
    const auto place = storages_.Read(tensor, op, slot);
    if (!place) return false;
    logged.storage = place->storage;
    logged.offset = place->offset;
  } else if (access.writes) {
    logged.storage = storages_.Written(tensor);
  }
  logged.written = access.writes;
  return true;
}

bool StepLog::AddArguments(const TracedCall& call, bool has_run) {
  const OpInfo& info = call.kind().info;
  bool whole = true;
  for (size_t slot = 0; whole && slot < call.arguments.size(); ++slot) {
    const c10::IValue& argument = call.arguments[slot];
    const auto add = [&](const at::Tensor& tensor) {
      Access access = info.AccessTo(slot, call.arguments);
      access.writes &= has_run;
      whole = whole && AddArgument(tensor, access, &info, slot);
    };
    if (argument.isTensor() && IsRealTensor(argument.toTensor())) {
      add(argument.toTensor());
      values_.push_back(placeholder_);
    } else if (IsListOfTensors(argument)) {
      values_.push_back(MapTensors(argument, [&](const at::Tensor& tensor) {
        add(tensor);
        return placeholder_.toTensor();
      }));
    } else {
      // A collective cannot be run again without its process group.
      whole =
          IsSafeToKeep(argument) || info.type() == OpInfo::Type::kCollective;
      values_.push_back(argument);
    }
  }
  entries_.back().results = tensors_.size();
  return whole;
}

void StepLog::AddOp(const TracedCall& call, Arguments results) {
  const OpTraits& kind = call.kind();
  const bool collective = kind.info.type() == OpInfo::Type::kCollective;
  // The two ends of a send and a receive may wait for each other in any order.
  const bool between_two = collective && (kind.info.Has(OpFact::kOnlySends) ||
                                          kind.info.Has(OpFact::kOverwrites));
  if (collective ? between_two : !kind.may_rerun) return LeaveOut(call);
  Begin({.context = call.context,
         .activity = call.activity,
         .promoted = call.promoted});
  bool whole = AddArguments(call, /*has_run=*/true);
  for (size_t i = 0; !collective && i < results.size(); ++i) {
    ForEachTensor(results[i], [&](const at::Tensor& tensor, int) {
      whole = whole && IsPlain(tensor);
    });
  }
  if (!whole) {
    Abandon();
    return LeaveOut(call);
  }
  if (!collective) AddResults(results);
  if (call.generator_state.defined())
    values_.emplace_back(call.generator_state);
  NoteWrites(kind);
  storages_.Tidy();
}

void StepLog::AddGraphResults(Arguments results) {
  if (entries_.empty() || entries_.back().type != LogEntry::Type::kOp) return;
  const OpTraits& kind = *entries_.back().context.own.op;
  const std::vector<at::Tensor> tensors = TensorsOf(results);
  if (!kind.is_graph || !absl::c_all_of(tensors, IsPlain)) return;
  // A CUDA graph gives the same storages at each call, with new contents.
  std::vector<bool> is_argument(storages_.size());
  for (const LoggedTensor& argument : ArgumentsOf(size() - 1)) {
    if (argument.storage != kNone) is_argument[argument.storage] = true;
  }
  for (const at::Tensor& result : tensors) {
    const StorageId id = storages_.Find(StorageOf(result));
    if (id != kNone && !is_argument[id]) storages_.Forget(StorageOf(result));
  }
  AddResults(results);
  NoteWrites(kind);
}

void StepLog::AddResults(Arguments results) {
  for (const c10::IValue& result : results) {
    ForEachTensor(result, [&](const at::Tensor& tensor, int) {
      LoggedTensor& logged = AddLayout(tensor);
      if (!HasElements(tensor)) return;
      const size_t known = storages_.size();
      logged.storage = storages_.Made(tensor);
      logged.written = logged.storage >= known;
    });
  }
}

void StepLog::NoteWrites(const OpTraits& kind) {
  const uint32_t entry = size() - 1;
  const absl::Span<const LoggedTensor> arguments = ArgumentsOf(entry);
  for (size_t i = entries_.back().arguments; i < tensors_.size(); ++i) {
    const LoggedTensor& output = tensors_[i];
    if (!output.written) continue;
    LoggedStorage& storage = storages_[output.storage];
    storage.last_writer = entry;
    storage.dtype = output.dtype;
    if (!IsInteger(output.dtype) || kind.info.is_foreach()) continue;
    storage.from_float |=
        absl::c_any_of(arguments, [&](const LoggedTensor& in) {
          if (in.storage == kNone) return false;
          return c10::isFloatingType(in.dtype)
                     ? kind.taints_integers
                     : storages_[in.storage].from_float;
        });
  }
}

void StepLog::LeaveOut(const TracedCall& call) {
  if (!call.kind().info.may_write()) return;
  ForEachUse(call, [&](const at::Tensor& tensor, size_t, Access access) {
    if (access.writes) storages_.Detach(StorageOf(tensor));
  });
}

bool StepLog::AddFailedOp(const TracedCall& call, const std::string& message) {
  Begin({.context = call.context,
         .type = LogEntry::Type::kFailedOp,
         .autocast_enabled = call.autocast_enabled});
  if (call.arguments.empty() || !AddArguments(call, /*has_run=*/false)) {
    Abandon();
    return false;
  }
  values_.emplace_back(message);
  return true;
}

void StepLog::AddAllocation(const OpContext& context, Arguments results) {
  for (const c10::IValue& result : results) {
    ForEachTensor(result, [&](const at::Tensor& tensor, int) {
      if (!IsPlain(tensor) || !HasElements(tensor)) return;
      storages_.Allocated(tensor, allocations_.size(),
                          context.own.op->info.Has(OpFact::kHandsIn));
    });
  }
  allocations_.push_back(context);
}

uint32_t StepLog::AddCheck(const OpContext& context, const at::Tensor& tensor,
                           Role role, const at::Tensor& replaced) {
  Begin({.context = context, .role = role, .type = LogEntry::Type::kCheck});
  if (!AddArgument(tensor, {}, nullptr, 0)) {
    Abandon();
    return kNone;
  }
  if (replaced.defined() && IsPlain(replaced))
    AddArgument(replaced, {}, nullptr, 0);
  entries_.back().results = tensors_.size();
  return size() - 1;
}

void StepLog::AddRole(const at::Tensor& tensor, Role role) {
  if (!IsPlain(tensor)) return;
  // The tracer knows the roles of the inputs, as it has seen their storages.
  const StorageId id = storages_.Find(StorageOf(tensor));
  if (id == kNone || storages_[id].input || storages_[id].unwritten) return;
  Begin({.role = role, .type = LogEntry::Type::kRole});
  AddArgument(tensor, {}, nullptr, 0);
  entries_.back().results = tensors_.size();
}

void StepLog::Clear() {
  entries_.clear();
  values_.clear();
  tensors_.clear();
  dims_.clear();
  allocations_.clear();
  storages_.Clear();
}

bool StepLog::IsFromFloat(const at::Tensor& tensor) const {
  const StorageId id =
      IsPlain(tensor) ? storages_.Find(StorageOf(tensor)) : kNone;
  return id != kNone && storages_[id].from_float;
}

absl::Span<const LoggedTensor> StepLog::ArgumentsOf(uint32_t entry) const {
  const LogEntry& logged = entries_[entry];
  return {tensors_.data() + logged.arguments,
          logged.results - logged.arguments};
}

absl::Span<const LoggedTensor> StepLog::ResultsOf(uint32_t entry) const {
  const size_t end =
      entry + 1 < size() ? entries_[entry + 1].arguments : tensors_.size();
  return {tensors_.data() + entries_[entry].results,
          end - entries_[entry].results};
}

Stack StepLog::StackOf(
    uint32_t entry,
    absl::FunctionRef<at::Tensor(const LoggedTensor&)> tensor) const {
  const LogEntry& logged = entries_[entry];
  const LoggedTensor* next = tensors_.data() + logged.arguments;
  Stack stack(logged.context.own.op->info.schema().arguments().size());
  for (size_t i = 0; i < stack.size(); ++i) {
    const c10::IValue& value = values_[logged.values + i];
    stack[i] =
        value.isTensor() || IsListOfTensors(value)
            ? MapTensors(value,
                         [&](const at::Tensor&) { return tensor(*next++); })
            : value;
  }
  return stack;
}

c10::IValue StepLog::ExtraOf(uint32_t entry) const {
  const LogEntry& logged = entries_[entry];
  const size_t at =
      logged.values + logged.context.own.op->info.schema().arguments().size();
  const size_t end =
      entry + 1 < size() ? entries_[entry + 1].values : values_.size();
  return at < end ? values_[at] : c10::IValue();
}

}  // namespace nanhound
