#include "tracer/record/undo_writer.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "tracer/tape/scan_item.h"

namespace nanhound {
namespace {

// An op that a birth keeps would keep every later undo of its storages. So
// after this many partial writes, one undo takes the whole storage.
constexpr uint32_t kMaxPartialWrites = 16384;
// Smaller copies of one op share an allocation.
constexpr int64_t kLargestSharedCopy = 1 << 20;
// A recipe pins its op, and that op's own recipes, so both are kept short.
constexpr uint64_t kFarthestRecipe = 16;
constexpr int kDeepestRecipe = 3;

int64_t Padded(const Extent& extent) {
  return (extent.begin % 16 + extent.bytes() + 15) / 16 * 16;
}

Region DenseRegion(const Extent& extent) { return {extent, 1}; }

Extent WholeOf(const c10::Storage& storage) {
  return {0, static_cast<int64_t>(storage.nbytes())};
}

// Whether the newest verdict on the table, if there is one yet, is clean.
bool LastSeenClean(const Value& table) {
  const Value* seen = &table;
  while (seen->other_rows && !seen->dirty()) seen = seen->other_rows.get();
  return !seen->dirty() && !seen->unknown;
}

}  // namespace

void UndoWriter::Hold(const Op& op, StorageState& state,
                      const c10::Storage& storage, Operand& operand,
                      bool is_input) {
  if (operand.borrowed) {
    return HoldBorrowed(op, {&state, &storage, &operand, operand.value->region},
                        operand, is_input);
  }
  operand.version = state.version.lock();
  if (operand.version) return;
  state.version = operand.version = MakeShared<StorageVersion>(
      &(*ledgers_)[SlotOf(operand.device)], &state, storage);
  window_->NoteHeld(operand.device, storage.nbytes());
}

void UndoWriter::HoldBorrowed(const Op& op, const Target& target,
                              Operand& operand, bool is_input) {
  MemoryLedger* ledger = &(*ledgers_)[SlotOf(operand.device)];
  const c10::Storage& storage = *target.storage;
  Shared<StorageVersion> newest = target.state->version.lock();
  BorrowedMemory* known = newest ? newest->borrowed() : nullptr;
  if (known != nullptr && operand.in_place) known->AcceptChange(storage);

  const OpTraits* kind = is_input ? op.kind() : nullptr;
  const bool can_refer = BorrowedMemory::CanReferTo(storage);
  const int64_t most_to_copy = BorrowedMemory::MostToCopy(
      storage, operand.role.type != pb::Damage::NONE,
      kind != nullptr ? &kind->info : nullptr, operand.slot);
  std::vector<Plan> plan{{.target = &target,
                          .undo = {DenseRegion(target.region.extent)},
                          .wants_copy = true}};
  if (target.region.extent.bytes() <= most_to_copy) MakeCopies(plan);
  const bool copied = plan[0].undo.copy != nullptr;
  if (!copied && kind != nullptr && kind->moves_data) {
    // The output of such an op says enough about its input.
    scans_->GiveUp(*operand.value);
  } else if (!copied) {
    operand.version = MakeShared<StorageVersion>(ledger, target.state, storage);
    scans_->Request(operand);
    scans_->Submit();
  }
  if (copied || !can_refer) {
    operand.version =
        MakeShared<StorageVersion>(ledger, std::move(plan[0].undo));
    return;
  }
  if (known == nullptr || !known->IfUnchanged()) {
    target.state->version = newest = MakeShared<StorageVersion>(
        ledger, std::make_unique<BorrowedMemory>(storage));
  }
  operand.version = std::move(newest);
}

void UndoWriter::ScanWrittenRows(Op& op, const c10::Storage& storage,
                                 Operand& output) {
  const Shared<Value>& before = op.inputs.front().value;
  if (output.value->state != Value::State::kOpen || !before) return;
  const bool is_clean =
      before->entry == ValueSource::kComputed && LastSeenClean(*before);
  // A scan of it all pays only if later steps are traced too.
  const bool stays_unseen =
      window_->frugal() && before->state == Value::State::kLazy &&
      before->entry == ValueSource::kUnseen && before->sources.empty();
  if (!is_clean && !stays_unseen) return;
  const at::Tensor rows =
      op.written_rows->Gather(storage, scans_->ScannerFor(output.device));
  output.value->other_rows = before;
  op.written_bytes += rows.nbytes() - output.bytes();
  scans_->Request(output, {ScanItemOf(rows, output.dtype), rows});
  scans_->Submit();
}

Undo UndoWriter::UndoFor(const Op& op, const Target& target,
                         const StorageVersion& version) {
  const Region& region = target.region;
  if (version.depth() >= kMaxPartialWrites) {
    return {DenseRegion(WholeOf(*target.storage))};
  }
  if (op.written_rows && target.argument->slot == 0) {
    return {region, op.written_rows};
  }
  if (region.bytes() * 2 > region.extent.bytes()) {
    return {DenseRegion(region.extent)};
  }
  return {region, std::make_shared<Selection>(region)};
}

std::vector<UndoWriter::Target> UndoWriter::JoinNeighbours(
    const std::vector<Target>& targets) {
  std::vector<Target> joined;
  for (auto first = targets.begin(); first != targets.end();) {
    Extent hull = first->region.extent;
    int64_t bytes = 0;
    auto end = first;
    for (; end != targets.end() && end->state == first->state; ++end) {
      hull = hull.Hull(end->region.extent);
      bytes += end->region.bytes();
    }
    if (end - first > 1 && bytes * 2 >= hull.bytes()) {
      joined.emplace_back(*first).region = DenseRegion(hull);
    } else {
      joined.insert(joined.end(), first, end);
    }
    first = end;
  }
  return joined;
}

void UndoWriter::BeforeWrites(Op& op, std::vector<Target> targets,
                              bool may_copy) {
  if (targets.size() > 1) targets = JoinNeighbours(targets);
  std::vector<Plan> plans;
  plans.reserve(targets.size());
  for (const Target& target : targets) {
    Plan plan{&target, target.state->version.lock()};
    if (!plan.version) continue;
    plan.undo = UndoFor(op, target, *plan.version);
    // The table does not remember the reads of borrowed memory.
    const bool needed = target.argument->value || plan.version->borrowed() ||
                        target.state->IsOnTape(plan.undo.region);
    if (may_copy && needed && plan.undo.selection) {
      if (!op.needs_no_copies) Gather(plan);
    } else {
      plan.wants_copy =
          may_copy && needed && !UseRecipe(op, plan) && !op.needs_no_copies;
    }
    plans.push_back(std::move(plan));
  }
  MakeCopies(plans);
  absl::flat_hash_set<uint64_t> without_undo;  // By storage.
  for (const Plan& plan : plans) {
    ScanBeforeItIsGone(plan);
    if (!plan.undo.copy && plan.undo.recipe.expired()) {
      without_undo.insert(plan.target->argument->storage);
    }
  }
  // Not only the targets: an in-place all-gather's input lies in its output.
  for (const Operand& input : op.inputs) {
    if (input.value && without_undo.contains(input.storage)) {
      scans_->Request(input);
    }
  }
  scans_->Submit();
  // Two targets may share a storage, and each must end its newest version.
  for (Plan& plan : plans) {
    Weak<StorageVersion>& newest = plan.target->state->version;
    if (const Shared<StorageVersion> version = newest.lock()) {
      const bool whole =
          plan.undo.Covers(DenseRegion(WholeOf(*plan.target->storage)));
      plan.version = version->Supersede(std::move(plan.undo), whole);
      newest = plan.version;
    }
  }
}

void UndoWriter::Gather(Plan& plan) {
  Undo& undo = plan.undo;
  const Operand& argument = *plan.target->argument;
  const int64_t bytes = undo.selection->bytes();
  try {
    if (window_->MakeRoom(argument.device, bytes) >= bytes) {
      undo.gathered = undo.selection->Gather(
          *plan.target->storage, scans_->ScannerFor(argument.device));
    }
  } catch (const std::exception& error) {
    if (!IsOutOfMemory(error)) throw;
  }
  if (!undo.gathered.defined()) return coverage_->Miss(Gap::kNoRoomForCopy);
  undo.copy = MakeShared<Copy>(plan.version->ledger(), undo.gathered.storage());
  undo.stream = argument.stream;
  coverage_->copied_bytes += bytes;
}

void UndoWriter::LetGo(StorageState& state, const c10::Storage& storage) {
  Operand whole(0, -1);
  whole.device = storage.device();
  whole.stream = CurrentStream(whole.device);
  const Region region = DenseRegion(WholeOf(storage));
  Op none;
  BeforeWrites(none, {{&state, &storage, &whole, region}}, /*may_copy=*/true);
  state.version.reset();
}

bool UndoWriter::UseRecipe(Op& op, Plan& plan) {
  const Value* value = plan.target->argument->value.get();
  if (value == nullptr || value->entry != ValueSource::kComputed ||
      !value->region.dense() ||
      value->region.extent != plan.undo.region.extent) {
    return false;
  }
  Shared<Op> producer = value->producer.lock();
  if (!producer || !producer->kind()->repeatable || producer->random ||
      producer->promoted || producer->partly_traced ||
      producer->pin_depth >= kDeepestRecipe ||
      producer->context.step != op.context.step ||
      op.sequence - producer->sequence > kFarthestRecipe) {
    return false;
  }
  plan.undo.recipe = producer;
  plan.undo.recipe_output = value->output;
  op.pin_depth = std::max<int>(op.pin_depth, producer->pin_depth + 1);
  if (op.pins.empty() || op.pins.back() != producer) {
    op.pins.push_back(std::move(producer));
  }
  return true;
}

void UndoWriter::MakeCopies(std::vector<Plan>& plans) {
  // Each round serves the plans of one device; nearly always, all of them.
  for (auto first = plans.begin(); first != plans.end(); ++first) {
    if (!first->wants_copy) continue;
    const c10::Device device = first->target->argument->device;
    const Stream stream = first->target->argument->stream;
    std::vector<Plan*> group;
    int64_t wanted = 0;
    for (auto plan = first; plan != plans.end(); ++plan) {
      if (!plan->wants_copy || plan->target->argument->device != device) {
        continue;
      }
      plan->wants_copy = false;
      group.push_back(&*plan);
      wanted += Padded(plan->undo.region.extent);
    }

    int64_t room = window_->MakeRoom(device, wanted);
    MemoryLedger* ledger = &(*ledgers_)[SlotOf(device)];
    int64_t shared_bytes = 0;
    std::vector<Plan*> sharing;
    for (Plan* plan : group) {
      const int64_t bytes = Padded(plan->undo.region.extent);
      if (bytes > room) continue;
      room -= bytes;
      plan->undo.copy_offset = plan->undo.region.extent.begin % 16;
      if (bytes > kLargestSharedCopy) {
        plan->undo.copy = Copy::Allocate(ledger, device, bytes);
      } else {
        plan->undo.copy_offset +=
            std::exchange(shared_bytes, shared_bytes + bytes);
        sharing.push_back(plan);
      }
    }
    if (!sharing.empty()) {
      const auto shared = Copy::Allocate(ledger, device, shared_bytes);
      for (Plan* plan : sharing) plan->undo.copy = shared;
    }

    std::vector<CopyItem> items;
    for (Plan* plan : group) {
      Undo& undo = plan->undo;
      if (!undo.copy) continue;
      undo.stream = stream;
      items.push_back({static_cast<char*>(undo.copy->storage().mutable_data()) +
                           undo.copy_offset,
                       static_cast<const char*>(plan->target->storage->data()) +
                           undo.region.extent.begin,
                       static_cast<uint64_t>(undo.region.extent.bytes())});
      coverage_->copied_bytes += undo.region.extent.bytes();
    }
    Scanner* scanner = scans_->ScannerFor(device);
    if (scanner == nullptr || !scanner->Copy(items, stream).ok()) {
      for (Plan* plan : group) plan->undo.copy = nullptr;
      items.clear();
    }
    if (items.size() < group.size()) {
      coverage_->Miss(Gap::kNoRoomForCopy, group.size() - items.size());
    }
  }
}

void UndoWriter::ScanBeforeItIsGone(const Plan& plan) {
  const Operand& argument = *plan.target->argument;
  const Undo& undo = plan.undo;
  // In the common case, a later scan finds all that it needs in the copy.
  const bool is_plain_copy = undo.copy && !undo.selection;
  const bool has_recipe = !undo.recipe.expired();
  for (const auto& value : plan.target->state->writes()) {
    if (value->state != Value::State::kOpen ||
        (is_plain_copy && undo.Covers(value->region)) ||
        !value->region.Overlaps(undo.region)) {
      continue;
    }
    const Shared<Op> producer = value->producer.lock();
    if (!producer) continue;
    // With a witness, it is recomputed only in the rare case that that is
    // dirty.
    if (has_recipe && !producer->scan_all && value == argument.value &&
        (argument.passed_on || value->witness)) {
      continue;
    }
    scans_->Request(producer->outputs[value->output]);
  }
}

}  // namespace nanhound
