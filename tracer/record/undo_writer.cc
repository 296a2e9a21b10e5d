#include "tracer/record/undo_writer.h"

#include <algorithm>
#include <utility>

namespace nanhound {
namespace {

constexpr int64_t kLargestBorrowedCopy = 16 << 20;
// Smaller copies of one op share an allocation.
constexpr int64_t kLargestSharedCopy = 1 << 20;
// A recipe pins its op, and that op's own recipes, so both are kept short.
constexpr uint64_t kFarthestRecipe = 16;
constexpr int kDeepestRecipe = 3;

int64_t Padded(const Extent& extent) {
  return (extent.begin % 16 + extent.bytes() + 15) / 16 * 16;
}

}  // namespace

void UndoWriter::Hold(StorageState& state, const c10::Storage& storage,
                      Operand& operand, bool needs_census) {
  MemoryLedger* ledger = &(*ledgers_)[SlotOf(operand.device)];
  if (!operand.borrowed) {
    operand.version = state.version.lock();
    if (!operand.version) {
      state.version = operand.version =
          MakeShared<StorageVersion>(ledger, &state, storage);
      window_->NoteHeld(operand.device, storage.nbytes());
    }
    return;
  }
  const Target target{&state, &storage, &operand, operand.value->region};
  std::vector<Plan> plan{
      {.target = &target, .undo = {target.region.extent}, .wants_copy = true}};
  if (target.region.extent.bytes() <= kLargestBorrowedCopy) MakeCopies(plan);
  if (!plan[0].undo.copy && needs_census) {
    operand.version = MakeShared<StorageVersion>(ledger, &state, storage);
    scans_->Request(operand);
    scans_->Submit();
  }
  operand.version = MakeShared<StorageVersion>(ledger, std::move(plan[0].undo));
}

void UndoWriter::BeforeWrites(Op& op, const std::vector<Target>& targets,
                              bool may_copy) {
  std::vector<Plan> plans;
  plans.reserve(targets.size());
  for (const Target& target : targets) {
    Plan plan{&target, target.state->version.lock(), {target.region.extent}};
    if (!plan.version) continue;
    const bool needed =
        target.argument->value || target.state->IsOnTape(plan.undo.extent);
    plan.wants_copy = may_copy && needed && !UseRecipe(op, plan);
    plans.push_back(std::move(plan));
  }
  MakeCopies(plans);
  for (const Plan& plan : plans) {
    if (!plan.undo.copy) ScanBeforeItIsGone(plan);
  }
  scans_->Submit();
  // Two targets may share a storage, and each must end its newest version.
  for (Plan& plan : plans) {
    Weak<StorageVersion>& newest = plan.target->state->version;
    if (const Shared<StorageVersion> version = newest.lock()) {
      plan.version = version->Supersede(std::move(plan.undo));
      newest = plan.version;
    }
  }
}

void UndoWriter::LetGo(StorageState& state, const c10::Storage& storage) {
  Operand whole(0, -1);
  whole.device = storage.device();
  whole.stream = CurrentStream(whole.device);
  const Region region{.extent = {0, static_cast<int64_t>(storage.nbytes())}};
  Op none;
  BeforeWrites(none, {{&state, &storage, &whole, region}}, /*may_copy=*/true);
}

bool UndoWriter::UseRecipe(Op& op, Plan& plan) {
  const Value* value = plan.target->argument->value.get();
  if (value == nullptr || value->entry != ValueSource::kComputed ||
      !value->region.dense()) {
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
      wanted += Padded(plan->undo.extent);
    }

    int64_t room = window_->MakeRoom(device, wanted);
    MemoryLedger* ledger = &(*ledgers_)[SlotOf(device)];
    int64_t shared_bytes = 0;
    std::vector<Plan*> sharing;
    for (Plan* plan : group) {
      const int64_t bytes = Padded(plan->undo.extent);
      if (bytes > room) continue;
      room -= bytes;
      plan->undo.copy_offset = plan->undo.extent.begin % 16;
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
                           undo.extent.begin,
                       static_cast<uint64_t>(undo.extent.bytes())});
      coverage_->copied_bytes += undo.extent.bytes();
    }
    Scanner* scanner = scans_->ScannerFor(device);
    if (scanner == nullptr || !scanner->Copy(items, stream).ok()) {
      for (Plan* plan : group) plan->undo.copy = nullptr;
      items.clear();
    }
    if (items.size() < group.size()) {
      coverage_->Miss("inputs of in-place ops that there was no room to keep",
                      "they are still checked; --window gives more room",
                      group.size() - items.size());
    }
  }
}

void UndoWriter::ScanBeforeItIsGone(const Plan& plan) {
  const Operand& argument = *plan.target->argument;
  const bool has_recipe = !plan.undo.recipe.expired();
  for (const auto& value : plan.target->state->writes()) {
    if (value->state != Value::State::kOpen ||
        !value->region.extent.Overlaps(plan.undo.extent)) {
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
  if (!has_recipe && argument.value) scans_->Request(argument);
}

}  // namespace nanhound
