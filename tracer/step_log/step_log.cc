#include "tracer/step_log/step_log.h"

#include <algorithm>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"
#include "tracer/site/launch_log.h"
#include "tracer/tape/tensor_facts.h"

namespace nanhound {
namespace {

// Where shapes or scalars change at each step, the table of calls grows. It is
// emptied once it has this many more than a few steps could use.
constexpr size_t kSpareCalls = 8192;
constexpr size_t kStepsOfCalls = 4;

// FSDP frees a storage under its tensors.
bool HasElements(const at::Tensor& plain) {
  return plain.numel() > 0 && StorageOf(plain).nbytes() > 0;
}

// Calls `visit(tensor, slot, access)` for each plain argument with elements
// whose access has that flag.
template <typename Visit>
void ForEachUse(const TracedCall& call, bool Access::*flag, Visit&& visit) {
  for (size_t slot = 0; slot < call.arguments.size(); ++slot) {
    const Access access = call.kind().info.AccessTo(slot, call.arguments);
    if (!(access.*flag)) continue;
    ForEachTensor(call.arguments[slot], [&](const at::Tensor& given, int) {
      WithValuesOf(given, [&](const at::Tensor& tensor) {
        if (IsPlain(tensor) && HasElements(tensor)) visit(tensor, slot, access);
      });
    });
  }
}

bool IsInteger(c10::ScalarType dtype) {
  return c10::isIntegralType(dtype, /*includeBool=*/false);
}

}  // namespace

bool StepLog::IsUnwritten(const at::Tensor& tensor) const {
  const StorageId id = storages_.Find(StorageOf(tensor));
  return id != kNone && storages_[id].unwritten;
}

void StepLog::BeforeWrites(const TracedCall& call) {
  const OpTraits& kind = call.kind();
  const bool accumulates = kind.adds && call.context.phase == pb::BACKWARD;
  // An op may read through one argument what it writes through another.
  absl::flat_hash_set<const c10::StorageImpl*> read;
  const auto is_read = [&](const at::Tensor& written) {
    if (read.empty()) {
      ForEachUse(call, &Access::reads, [&](const at::Tensor& tensor, auto...) {
        read.insert(StorageOf(tensor).unsafeGetStorageImpl());
      });
    }
    return read.contains(StorageOf(written).unsafeGetStorageImpl());
  };
  const auto save = [&](const at::Tensor& tensor, size_t slot, Access access) {
    const StorageId id = storages_.Find(StorageOf(tensor));
    // What the step made itself needs no copy.
    if (id != kNone && !storages_[id].input &&
        (!storages_[id].unwritten || kind.is_triton)) {
      return;
    }
    const bool has_rows = slot == 0 && call.arguments[0].isTensor() &&
                          IsPlain(call.arguments[0].toTensor());
    storages_.BeforeWrite(
        tensor, access.reads || is_read(tensor), accumulates,
        has_rows ? Selection::OfRowsWrittenBy(kind.info, call.arguments)
                 : nullptr);
  };
  ForEachUse(call, &Access::writes, save);
  storages_.SubmitCopies();
}

inline void StepLog::Begin(const LogEntry& entry) {
  key_ = KeyOf(entry);
  uses_.clear();
}

// One copy serves arguments and results, so it is fetched once for each op.
[[gnu::noinline, gnu::flatten]] void StepLog::AddUse(
    const c10::TensorImpl* tensor, int64_t offset, StorageId storage,
    bool written) {
  uses_.push_back({tensor, offset, storage, written});
  key_ = Mix(key_, uses_.back());
  storage_ids_.push_back(storage);
}

[[gnu::noinline]] void StepLog::Abandon() {
  storage_ids_.resize(storage_ids_.size() - uses_.size());
  while (!objects_.empty() && objects_.back().entry == size_)
    objects_.pop_back();
}

inline void StepLog::Commit(const LogEntry& entry, Arguments arguments,
                            size_t results) {
  if (size_ == entries_.size()) entries_.emplace_back();
  Entry& added = entries_[size_];
  if (added.key != key_ || added.call == kNone) [[unlikely]] {
    const uint32_t known = calls_.Find(key_);
    added.call = known != kNone
                     ? known
                     : calls_.Add(key_, entry, arguments, uses_, results);
    added.key = key_;
  }
  added.storages = storage_ids_.size() - uses_.size();
  added.module_call = entry.context.call;
  ++size_;
  PrefetchAfter(&added);
  PrefetchAfter(storage_ids_.data() + storage_ids_.size());
}

inline bool StepLog::AddArgument(const at::Tensor& tensor, Access access,
                                 const OpTraits* kind, size_t slot) {
  if (!IsPlain(tensor)) return false;
  TensorUse use{tensor.unsafeGetTensorImpl(), tensor.storage_offset()};
  if (HasElements(tensor)) {
    if (access.writes && kind->is_triton && IsUnwritten(tensor))
      access.reads = false;
    if (access.reads) {
      const auto place =
          storages_.Read(tensor, kind ? &kind->info : nullptr, slot);
      if (!place) return false;
      use.storage = place->storage;
      use.offset = place->offset;
    } else if (access.writes) {
      use.storage = storages_.Written(tensor);
    }
    use.written = access.writes;
  }
  AddUse(use.tensor, use.offset, use.storage, use.written);
  return true;
}

[[gnu::noinline]] bool StepLog::AddList(const c10::IValue& list, Access access,
                                        const OpTraits& kind, size_t slot) {
  const c10::ArrayRef<c10::IValue> items = list.toListRef();
  key_ = Mix(key_, items.size());
  return absl::c_all_of(items, [&](const c10::IValue& item) {
    if (item.isTensor() && IsRealTensor(item.toTensor()))
      return AddArgument(item.toTensor(), access, &kind, slot);
    return item.isList() ? AddList(item, access, kind, slot)
                         : MixScalar(item, &key_);
  });
}

inline bool StepLog::AddArguments(const TracedCall& call, bool has_run) {
  const OpTraits& kind = call.kind();
  const auto access_to = [&](size_t slot) {
    Access access = kind.info.AccessTo(slot, call.arguments);
    access.writes &= has_run;
    return access;
  };
  for (uint32_t slot = 0; slot < call.arguments.size(); ++slot) {
    const c10::IValue& argument = call.arguments[slot];
    if (argument.isTensor() && IsRealTensor(argument.toTensor())) {
      if (!AddArgument(argument.toTensor(), access_to(slot), &kind, slot))
        return false;
    } else if (argument.isList()) {
      if (!AddList(argument, access_to(slot), kind, slot)) return false;
    } else if (!MixScalar(argument, &key_)) [[unlikely]] {
      // A collective cannot be run again without its process group.
      if (!IsSafeToKeep(argument) &&
          kind.info.type() != OpInfo::Type::kCollective) {
        return false;
      }
      key_ = Mix(key_, kNone);
      objects_.push_back({size_, slot, argument});
    }
  }
  return true;
}

inline void StepLog::AddResult(const at::Tensor& tensor) {
  TensorUse use{tensor.unsafeGetTensorImpl(), tensor.storage_offset()};
  if (HasElements(tensor)) {
    const size_t known = storages_.size();
    use.storage = storages_.Made(tensor);
    use.written = use.storage >= known;
  }
  AddUse(use.tensor, use.offset, use.storage, use.written);
}

inline void StepLog::NoteWrites(const OpTraits& kind, size_t arguments) {
  const auto taints = [&](const TensorUse& in) {
    if (in.storage == kNone) return false;
    return c10::isFloatingType(in.tensor->dtype().toScalarType())
               ? kind.taints_integers
               : storages_[in.storage].from_float;
  };
  for (const TensorUse& output : uses_) {
    if (!output.written) continue;
    LoggedStorage& storage = storages_[output.storage];
    storage.last_writer = size_ - 1;
    storage.dtype = output.tensor->dtype().toScalarType();
    if (IsInteger(storage.dtype) && !kind.info.is_foreach()) [[unlikely]] {
      storage.from_float |=
          std::any_of(uses_.begin(), uses_.begin() + arguments, taints);
    }
  }
}

[[gnu::flatten]] absl::Span<const TensorUse> StepLog::AddOp(
    const TracedCall& call, Arguments results) {
  const OpTraits& kind = call.kind();
  const bool collective = kind.info.type() == OpInfo::Type::kCollective;
  // The two ends of a send and a receive may wait for each other in any order.
  bool whole = collective ? !kind.info.Has(OpFact::kOnlySends) &&
                                !kind.info.Has(OpFact::kOverwrites)
                          : kind.may_rerun;
  if (collective) results = {};
  LogEntry entry{.context = call.context,
                 .activity = call.activity,
                 .promoted = call.promoted};
  // Its values stand for a sparse result, such as the gradient of a table.
  c10::IValue values;
  if (results.size() == 1 && results[0].isTensor() &&
      results[0].toTensor().is_sparse()) [[unlikely]] {
    values = SparseValuesOf(results[0].toTensor());
    results = values;
    entry.gives_sparse = true;
  }
  Begin(entry);
  whole = whole && AddArguments(call, /*has_run=*/true);
  for (const c10::IValue& result : results) {
    ForEachTensor(result, [&](const at::Tensor& tensor, int) {
      whole = whole && IsPlain(tensor);
    });
  }
  if (!whole) [[unlikely]] {
    Abandon();
    LeaveOut(call);
    // What a copy gives, as of a batch, is data like any other input.
    if (!kind.copies && !entry.gives_sparse)
      AddAllocation(call.context, results);
    return {};
  }
  const size_t arguments = uses_.size();
  for (const c10::IValue& result : results) {
    ForEachTensor(result,
                  [&](const at::Tensor& tensor, int) { AddResult(tensor); });
  }
  if (call.generator_state.defined()) [[unlikely]]
    objects_.push_back({size_, kNone, call.generator_state});
  Commit(entry, call.arguments, uses_.size() - arguments);
  NoteWrites(kind, arguments);
  storages_.Tidy();
  return {uses_.data(), arguments};
}

void StepLog::AddGraphResults(absl::Span<const at::Tensor> results) {
  if (size_ == 0) return;
  Entry& last = entries_[size_ - 1];
  const CallTable::Call& call = calls_[last.call];
  if (call.entry.type != LogEntry::Type::kOp || call.end != call.results)
    return;
  const OpTraits& kind = *call.entry.context.own.op;
  if (!kind.is_graph || !absl::c_all_of(results, IsPlain)) return;
  // A CUDA graph gives the same storages at each call, with new contents.
  std::vector<bool> is_argument(storages_.size());
  for (size_t i = last.storages; i < storage_ids_.size(); ++i) {
    if (storage_ids_[i] != kNone) is_argument[storage_ids_[i]] = true;
  }
  for (const at::Tensor& result : results) {
    const StorageId id = storages_.Find(StorageOf(result));
    if (id != kNone && !is_argument[id]) storages_.Forget(StorageOf(result));
  }
  key_ = last.key;
  uses_.clear();
  for (const at::Tensor& result : results) AddResult(result);
  const uint32_t known = calls_.Find(key_);
  last.call =
      known != kNone ? known : calls_.AddWithResults(key_, last.call, uses_);
  last.key = key_;
  NoteWrites(kind, /*arguments=*/0);
}

[[gnu::noinline]] void StepLog::LeaveOut(const TracedCall& call) {
  if (!call.kind().info.may_write()) return;
  ForEachUse(call, &Access::writes, [&](const at::Tensor& tensor, auto...) {
    storages_.Detach(StorageOf(tensor));
  });
}

bool StepLog::AddFailedOp(const TracedCall& call, const std::string& message) {
  const LogEntry entry{.context = call.context,
                       .type = LogEntry::Type::kFailedOp,
                       .autocast_enabled = call.autocast_enabled};
  Begin(entry);
  if (call.arguments.empty() || !AddArguments(call, /*has_run=*/false)) {
    Abandon();
    return false;
  }
  objects_.push_back({size_, kNone, message});
  Commit(entry, call.arguments, /*results=*/0);
  return true;
}

[[gnu::noinline]] void StepLog::AddAllocation(const OpContext& context,
                                              Arguments results) {
  const OpInfo& op = context.own.op->info;
  const bool has_data =
      op.type() != OpInfo::Type::kAllocation || op.Has(OpFact::kHandsIn);
  for (const c10::IValue& result : results) {
    ForEachTensor(result, [&](const at::Tensor& tensor, int) {
      if (!IsPlain(tensor) || !HasElements(tensor)) return;
      storages_.Allocated(tensor, allocations_.size(), has_data);
    });
  }
  allocations_.push_back({context, NextSequenceNumber()});
}

uint32_t StepLog::AddCheck(const OpContext& context, const at::Tensor& tensor,
                           Role role, const at::Tensor& replaced) {
  const LogEntry entry{
      .context = context, .role = role, .type = LogEntry::Type::kCheck};
  Begin(entry);
  if (!AddArgument(tensor, {}, nullptr, 0)) return kNone;
  if (replaced.defined()) AddArgument(replaced, {}, nullptr, 0);
  Commit(entry, {}, /*results=*/0);
  return size_ - 1;
}

void StepLog::AddRole(const at::Tensor& tensor, Role role) {
  if (!IsPlain(tensor)) return;
  // The tracer knows the roles of the inputs, as it has seen their storages.
  const StorageId id = storages_.Find(StorageOf(tensor));
  if (id == kNone || storages_[id].input || storages_[id].unwritten) return;
  const LogEntry entry{.role = role, .type = LogEntry::Type::kRole};
  Begin(entry);
  AddArgument(tensor, {}, nullptr, 0);
  Commit(entry, {}, /*results=*/0);
}

void StepLog::Clear() {
  if (calls_.size() > kStepsOfCalls * entries_.size() + kSpareCalls) {
    calls_.Clear();
    entries_.clear();
  }
  size_ = 0;
  storage_ids_.clear();
  objects_.clear();
  allocations_.clear();
  storages_.Clear();
}

bool StepLog::IsFromFloat(const at::Tensor& tensor) const {
  const StorageId id =
      IsPlain(tensor) ? storages_.Find(StorageOf(tensor)) : kNone;
  return id != kNone && storages_[id].from_float;
}

LogEntry StepLog::operator[](uint32_t entry) const {
  LogEntry logged = calls_[entries_[entry].call].entry;
  logged.context.call = entries_[entry].module_call;
  return logged;
}

LoggedTensors StepLog::TensorsBetween(uint32_t entry, uint32_t begin,
                                      uint32_t end) const {
  const Entry& logged = entries_[entry];
  LoggedTensors tensors;
  for (uint32_t i = begin; i < end; ++i) {
    tensors.emplace_back(calls_.tensor(i)).storage =
        storage_ids_[logged.storages + i - calls_[logged.call].arguments];
  }
  return tensors;
}

LoggedTensors StepLog::ArgumentsOf(uint32_t entry) const {
  const CallTable::Call& call = calls_[entries_[entry].call];
  return TensorsBetween(entry, call.arguments, call.results);
}

LoggedTensors StepLog::ResultsOf(uint32_t entry) const {
  const CallTable::Call& call = calls_[entries_[entry].call];
  return TensorsBetween(entry, call.results, call.end);
}

c10::IValue StepLog::ObjectOf(uint32_t entry, uint32_t slot) const {
  const auto found =
      absl::c_partition_point(objects_, [&](const Object& object) {
        return std::pair(object.entry, object.slot) < std::pair(entry, slot);
      });
  return found != objects_.end() && found->entry == entry && found->slot == slot
             ? found->value
             : c10::IValue();
}

Stack StepLog::StackOf(
    uint32_t entry,
    absl::FunctionRef<at::Tensor(const LoggedTensor&)> tensor) const {
  const CallTable::Call& call = calls_[entries_[entry].call];
  const LoggedTensors tensors = ArgumentsOf(entry);
  const LoggedTensor* next = tensors.data();
  Stack stack(call.entry.context.own.op->info.schema().arguments().size());
  for (uint32_t slot = 0; slot < stack.size(); ++slot) {
    const c10::IValue& value = calls_.value(call.values + slot);
    stack[slot] = value.isNone() ? ObjectOf(entry, slot)
                                 : MapTensors(value, [&](const at::Tensor&) {
                                     return tensor(*next++);
                                   });
  }
  return stack;
}

}  // namespace nanhound
