#include "tracer/provenance/birth_ops.h"

#include <algorithm>
#include <limits>
#include <map>
#include <tuple>
#include <utility>

#include "absl/algorithm/container.h"
#include "tracer/site/site_table.h"
#include "tracer/tape/op_part.h"
#include "tracer/tape/restore.h"
#include "tracer/tape/tensor_facts.h"

namespace nanhound {
namespace {

constexpr size_t kMaxBirths = 64;
constexpr size_t kMaxPerSite = 4;
constexpr size_t kMaxPerSiteAndReview = 2;
constexpr size_t kMaxOps = 2048;
// A habitual birth comes every step, so it has to be cheap.
constexpr size_t kMaxOpsIfHabitual = 64;

// A suspect birth holds this many slice budgets before it, and as many after.
constexpr int64_t kBudgetsOfSuspect = 8;
constexpr uint64_t kOpsThatLargeOpsStay = 16;

size_t MaxOps(const Birth& birth) {
  return birth.habitual ? kMaxOpsIfHabitual : kMaxOps;
}

// Whether ops computed all of it, and `test` holds for each of their writes.
template <typename Test>
bool IsComputed(const Operand& operand, Test&& test) {
  if (!operand.value) return false;
  const Value& value = *operand.value;
  bool all = value.entry == ValueSource::kComputed || value.covered_by_writes;
  ForEachWrite(value, [&](const Value& write) { all &= test(write); });
  return all;
}

bool IsOnChain(const Operand& operand, const Birth* birth) {
  return IsComputed(operand, [&](const Value& write) {
    return write.taint && write.taint->Carries(birth);
  });
}

bool IsHeldByProgram(const Operand& operand) {
  const c10::Storage* storage = StorageIfIntact(operand);
  return storage != nullptr &&
         HolderCount(*storage->unsafeGetStorageImpl()) > 1;
}

// Lets go of the data of the operands that `test` picks. True if there were
// any.
template <typename Test>
bool DropData(Op& op, Test&& test) {
  bool dropped = false;
  for (auto* operands : {&op.inputs, &op.outputs}) {
    for (Operand& operand : *operands) {
      if (!operand.version || !test(operand)) continue;
      operand.version = nullptr;
      dropped = true;
    }
  }
  // It can no longer be run again for what an in-place op overwrites.
  if (dropped) op.pin_depth = std::numeric_limits<uint8_t>::max();
  return dropped;
}

bool IsLargeAndSpare(const Operand& operand, int64_t slice_bytes) {
  return operand.bytes() > slice_bytes &&
         IsComputed(
             operand,
             [](const Value& write) { return !write.producer.expired(); }) &&
         !IsHeldByProgram(operand);
}

// The op, and those that have to be run again to restore its inputs.
void AddWithPins(const Op& op, absl::flat_hash_set<const Op*>* ops) {
  if (!ops->insert(&op).second) return;
  for (const Shared<Op>& pinned : op.pins) AddWithPins(*pinned, ops);
}

}  // namespace

BirthKind KindOf(const Birth& birth) {
  const std::shared_ptr<BirthOps> ops = birth.evidence.lock();
  return ops && ops->kind ? *ops->kind : Diagnose(birth);
}

int64_t BirthOpsStore::RoomOf(const BirthOps& ops) const {
  return slice_bytes_ * (ops.suspect ? kBudgetsOfSuspect : 1);
}

int64_t BirthOpsStore::CostOfAncestor(const BirthOps& ops,
                                      const Op& ancestor) const {
  return ops.suspect ? std::min(ancestor.written_bytes, slice_bytes_)
                     : ancestor.written_bytes;
}

// A slice computes the chain's own values, so a suspect pays only for the rest.
int64_t BirthOpsStore::CostOfDescendant(const BirthOps& ops,
                                        const OutputRef& ref) const {
  if (!ops.suspect) return ref.operand().bytes();
  int64_t bytes = 0;
  for (const Operand* input : JoinedOperands(
           *ref.op, ref.op->inputs, ref.op->PositionOf(ref.operand()))) {
    if (!IsOnChain(*input, ops.birth.get())) bytes += input->bytes();
  }
  return std::min(bytes, slice_bytes_);
}

void BirthOpsStore::FindAncestors(BirthOps& ops) const {
  const int64_t step = ops.origin->context.step;
  std::map<uint64_t, Shared<Op>> frontier;
  const auto add_producers = [&](const Op& op) {
    for (const Operand& input : op.inputs) {
      if (!input.value || !input.value->is_float) continue;
      ForEachWrite(*input.value, [&](const Value& write) {
        Shared<Op> producer = write.producer.lock();
        if (producer && write.step >= step) {
          frontier.try_emplace(producer->sequence, producer);
        }
      });
    }
  };
  add_producers(*ops.origin);
  int64_t room = RoomOf(ops);
  while (!frontier.empty() && ops.ancestors.size() < MaxOps(*ops.birth) &&
         room > 0) {
    ops.ancestors.push_back(
        frontier.extract(std::prev(frontier.end())).mapped());
    room -= CostOfAncestor(ops, *ops.ancestors.back());
    add_producers(*ops.ancestors.back());
  }
}

// Cuts it down to what it would hold if it had never been suspect.
void BirthOpsStore::Trim(BirthOps& ops) const {
  if (!std::exchange(ops.suspect, false)) return;
  size_t kept = 0;
  for (int64_t room = RoomOf(ops); kept < ops.ancestors.size() && room > 0;) {
    room -= CostOfAncestor(ops, *ops.ancestors[kept++]);
  }
  ops.ancestors.resize(kept);
  int64_t bytes = 0;
  for (kept = 0; kept < ops.descendants.size() && bytes <= RoomOf(ops);) {
    bytes += CostOfDescendant(ops, ops.descendants[kept++]);
  }
  ops.descendants.resize(kept);
  // If it had stopped taking descendants, later ones would leave a gap.
  if (ops.descendant_bytes <= slice_bytes_ * kBudgetsOfSuspect) {
    ops.descendant_bytes = bytes;
  }
}

void BirthOpsStore::Open(const std::shared_ptr<Birth>& birth,
                         const Shared<Op>& origin) {
  const uint64_t site = SiteTable::Get().SiteKey(birth->context);
  birth->habitual = harmless_sites_.contains({site, birth->infinite()});
  std::vector<size_t> same_site;
  size_t recent = 0;
  for (size_t i = 0; i < held_.size(); ++i) {
    if (held_[i]->site != site ||
        held_[i]->birth->infinite() != birth->infinite())
      continue;
    same_site.push_back(i);
    recent += held_[i]->review == reviews_ ? 1 : 0;
  }
  // Of a site's births, the earliest take the blame.
  if (recent >= kMaxPerSiteAndReview) return;
  if (same_site.size() >= kMaxPerSite) Release(same_site[1]);
  if (held_.size() >= kMaxBirths) Release(LeastSuspect());

  auto ops = std::make_shared<BirthOps>(BirthOps{.birth = birth,
                                                 .site = site,
                                                 .review = reviews_,
                                                 .suspect = !birth->habitual,
                                                 .origin = origin});
  if (birth->entry == ValueSource::kComputed) FindAncestors(*ops);
  birth->evidence = ops;
  held_.push_back(std::move(ops));
}

void BirthOpsStore::AddDescendant(const Birth& birth,
                                  const OutputRef& descendant) {
  const std::shared_ptr<BirthOps> ops = birth.evidence.lock();
  if (!ops || ops->descendant_bytes > RoomOf(*ops) ||
      ops->descendants.size() >= MaxOps(birth)) {
    return;
  }
  ops->descendant_bytes += CostOfDescendant(*ops, descendant);
  ops->descendants.push_back(descendant);
}

void BirthOpsStore::KeepIfLarge(const Shared<Op>& evicted) {
  // Another holder may count on running it again.
  if (evicted->written_bytes > slice_bytes_ && evicted.use_count() == 1 &&
      evicted->sequence + kOpsThatLargeOpsStay >= latest_) {
    evicted->pin_depth = std::numeric_limits<uint8_t>::max();
    large_.push_back(evicted);
  }
  for (const Shared<Op>& op : large_) {
    DropData(*op, [&](const Operand& operand) {
      return operand.bytes() > slice_bytes_ && !IsHeldByProgram(operand);
    });
  }
}

void BirthOpsStore::ForgetOldLargeOps() {
  while (!large_.empty() &&
         large_.front()->sequence + kOpsThatLargeOpsStay < latest_) {
    large_.pop_front();
  }
}

void BirthOpsStore::Review(const absl::flat_hash_set<const Birth*>& live) {
  ++reviews_;
  for (size_t i = 0; i < held_.size();) {
    if (!live.contains(held_[i]->birth.get())) {
      Release(i);
      continue;
    }
    // It has outlived a whole step, and may well live for ever.
    if (held_[i]->review + 2 == reviews_) {
      NoteHarmless(*held_[i]);
      Trim(*held_[i]);
    }
    ++i;
  }
}

// Old births that are still alive have had their chance to do damage. Among new
// ones, the latest are the likeliest to be mere consequences.
size_t BirthOpsStore::LeastSuspect() const {
  const auto worth = [&](const std::shared_ptr<BirthOps>& ops) {
    const Birth& birth = *ops->birth;
    return std::tuple(!birth.damaging, !birth.habitual, ops->review == reviews_,
                      ~birth.serial);
  };
  return absl::c_min_element(held_,
                             [&](const auto& a, const auto& b) {
                               return worth(a) < worth(b);
                             }) -
         held_.begin();
}

bool BirthOpsStore::ReleaseSome() {
  if (!large_.empty()) {
    large_.clear();
    return true;
  }
  if (held_.empty()) return false;
  const size_t least = LeastSuspect();
  if (held_[least]->suspect && (DropRecomputable() || ShortenLongest())) {
    return true;
  }
  Release(least);
  return true;
}

// In the order of what a slice would miss least. False if nothing is left.
bool BirthOpsStore::DropRecomputable() {
  absl::flat_hash_set<const Op*> origins;
  for (const auto& ops : held_) AddWithPins(*ops->origin, &origins);
  bool dropped = false;
  const auto drop = [&](Op& op, const auto& test) {
    if (!origins.contains(&op)) dropped |= DropData(op, test);
  };
  for (const auto& ops : held_) {
    const Op* last = nullptr;
    for (size_t& i = ops->descendants_dropped; i < ops->descendants.size();
         ++i) {
      Op& op = *ops->descendants[i].op;
      if (std::exchange(last, &op) == &op) continue;
      drop(op, [&](const Operand& operand) {
        return IsOnChain(operand, ops->birth.get());
      });
    }
  }
  if (dropped) return true;

  const auto is_large = [&](const Operand& operand) {
    return IsLargeAndSpare(operand, slice_bytes_);
  };
  for (const auto& ops : held_) {
    for (const Shared<Op>& ancestor : ops->ancestors) drop(*ancestor, is_large);
  }
  if (dropped) return true;

  for (const auto& ops : held_) {
    if (ops->birth->entry != ValueSource::kComputed) continue;
    const Operand& result = ops->origin->outputs[ops->birth->operand];
    if (!result.version || !is_large(result)) continue;
    ops->kind = Diagnose(*ops->birth);
    dropped |= DropData(*ops->origin, [&](const Operand& operand) {
      return &operand == &result;
    });
  }
  return dropped;
}

// Halves the longest list of ops. False if only origins are left.
bool BirthOpsStore::ShortenLongest() {
  const auto length = [](const std::shared_ptr<BirthOps>& ops) {
    return std::max(ops->ancestors.size(), ops->descendants.size());
  };
  BirthOps& ops = **absl::c_max_element(
      held_,
      [&](const auto& a, const auto& b) { return length(a) < length(b); });
  // The chain's values are gone by now, so its ops hold less than the
  // ancestors.
  if (!ops.ancestors.empty()) {
    ops.ancestors.resize(ops.ancestors.size() / 2);
    return true;
  }
  if (ops.descendants.empty()) return false;
  ops.descendants.resize(ops.descendants.size() / 2);
  ops.descendant_bytes = std::numeric_limits<int64_t>::max();
  return true;
}

void BirthOpsStore::Release(size_t index) {
  const std::shared_ptr<BirthOps> ops = std::move(held_[index]);
  held_.erase(held_.begin() + index);
  NoteHarmless(*ops);
}

void BirthOpsStore::NoteHarmless(BirthOps& ops) {
  if (ops.birth->damaging) return;
  if (ops.review < reviews_)
    harmless_sites_.insert({ops.site, ops.birth->infinite()});
  on_harmless_(ops);
  ops.vanished_chain = nullptr;
}

}  // namespace nanhound
