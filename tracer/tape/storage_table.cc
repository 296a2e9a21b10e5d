#include "tracer/tape/storage_table.h"

#include <algorithm>
#include <vector>

#include "absl/algorithm/container.h"
#include "tracer/tape/tensor_facts.h"

namespace nanhound {
namespace {

constexpr size_t kMaxReads = 8;
constexpr size_t kMaxCleanWrites = 32;
constexpr size_t kMaxWrites = 1024;

using Extents = absl::InlinedVector<Extent, 4>;

Extents Without(const Extents& extents, const Extent& cut) {
  Extents rest;
  for (const Extent& extent : extents) {
    const Extent before{extent.begin, std::min(extent.end, cut.begin)};
    const Extent after{std::max(extent.begin, cut.end), extent.end};
    if (before.bytes() > 0) rest.push_back(before);
    if (after.bytes() > 0) rest.push_back(after);
  }
  return rest;
}

template <typename Values, typename Predicate>
void EraseIf(Values& values, Predicate predicate) {
  values.erase(std::remove_if(values.begin(), values.end(), predicate),
               values.end());
}

}  // namespace

void StorageState::Forget() {
  table_->states_.erase(owner_._unsafe_get_target());
}

Shared<Value> StorageState::Find(const Region& region) const {
  for (auto write = writes_.rbegin(); write != writes_.rend(); ++write) {
    if ((*write)->region == region) return *write;
    if ((*write)->region.Overlaps(region)) break;
  }
  for (const auto& read : reads_) {
    if (read->region == region) return read;
  }
  return nullptr;
}

void StorageState::AddRead(const Shared<Value>& value, bool trusted) {
  bool all_computed = trusted;
  Extents uncovered = {value->region.extent};
  for (auto it = writes_.rbegin(); it != writes_.rend() && !uncovered.empty();
       ++it) {
    const Value& write = **it;
    if (std::none_of(
            uncovered.begin(), uncovered.end(),
            [&](const Extent& e) { return e.Overlaps(write.region.extent); }) ||
        !write.region.Overlaps(value->region)) {
      continue;
    }
    if (value->sources.empty()) {
      value->place = write.place;
      value->dtype_by_autocast = write.dtype_by_autocast;
      value->gradient = false;
    }
    value->sources.push_back(*it);
    value->from_float |= write.from_float;
    value->gradient |= write.gradient;
    value->from_backward |= write.from_backward;
    all_computed &= write.entry == ValueSource::kComputed &&
                    write.region.dtype == value->region.dtype;
    if (write.region.dense() || write.region == value->region) {
      uncovered = Without(uncovered, write.region.extent);
    }
  }
  value->covered_by_writes = all_computed && uncovered.empty();
  if (!trusted) return;
  if (reads_.size() == kMaxReads) reads_.erase(reads_.begin());
  reads_.push_back(value);
}

void StorageState::AddWrite(Shared<Value> value) {
  const Region& region = value->region;
  if (reads_.empty() && writes_.empty()) {
    return writes_.push_back(std::move(value));
  }
  EraseIf(reads_,
          [&](const auto& read) { return read->region.Overlaps(region); });
  EraseIf(writes_,
          [&](const auto& write) { return region.Covers(write->region); });
  if (writes_.size() >= std::max<size_t>(thin_out_at_, kMaxCleanWrites)) {
    ThinOutWrites();
  }
  writes_.push_back(std::move(value));
}

void StorageState::ThinOutWrites() {
  // A read that misses a forgotten write is scanned rather than trusted. But a
  // write that is on a chain has to stay, as does one that hides part of it.
  std::vector<const Region*> on_chains;
  size_t excess = writes_.size() - kMaxCleanWrites / 2;
  EraseIf(writes_, [&](const Shared<Value>& write) {
    if (write->taint) on_chains.push_back(&write->region);
    if (excess == 0 || write->taint || !write->judged) return false;
    const bool hides_chain = absl::c_any_of(
        on_chains,
        [&](const Region* other) { return other->Overlaps(write->region); });
    excess -= hides_chain ? 0 : 1;
    return !hides_chain;
  });
  // The oldest are the most to blame, and the newest the likeliest to be read.
  if (writes_.size() > kMaxWrites) {
    writes_.erase(writes_.begin() + kMaxWrites / 2,
                  writes_.end() - kMaxWrites / 2);
  }
  thin_out_at_ = writes_.size() * 5 / 4;
}

void StorageState::ForgetValues() {
  reads_.clear();
  EraseIf(writes_,
          [](const auto& write) { return !write->taint || !write->is_float; });
  for (Shared<Value>& write : writes_) {
    auto lazy = MakeShared<Value>(Region(write->region));
    lazy->entry = ValueSource::kUnseen;
    lazy->is_float = true;
    lazy->step = write->step;
    lazy->taint = std::make_unique<Taint>(*write->taint);
    write = std::move(lazy);
  }
}

bool StorageState::IsOnTape(const Region& region) const {
  const auto held = [&](const Shared<Value>& value) {
    return value.use_count() > 1 && value->region.Overlaps(region);
  };
  return absl::c_any_of(writes_, held) || absl::c_any_of(reads_, held);
}

void StorageState::SetRole(const Extent& extent, Role role) {
  EraseIf(roles_, [&](const auto& entry) { return entry.first == extent; });
  roles_.emplace_back(extent, role);
}

Role StorageState::RoleOf(const Extent& extent) const {
  for (const auto& [where, role] : roles_) {
    if (where.Overlaps(extent)) return role;
  }
  return {};
}

StorageState& StorageTable::Of(const c10::Storage& storage) {
  if (states_.size() >= forget_at_) ForgetDead();
  const auto [entry, added] = states_.try_emplace(
      storage.unsafeGetStorageImpl(), this, storage, last_id_ + 1);
  last_id_ += added ? 1 : 0;
  return entry->second;
}

void StorageTable::ForEachLiveValue(
    absl::FunctionRef<void(const Value&)> visit) {
  ForgetDead();
  for (const auto& [storage, state] : states_) {
    if (!state.version.expired() && HolderCount(*storage) <= 1) continue;
    for (const auto& value : state.writes_) visit(*value);
    for (const auto& value : state.reads_) visit(*value);
  }
}

void StorageTable::HandOver(const c10::Storage& from, const c10::Storage& to) {
  const StorageState& source = Of(from);
  StorageState& target = Of(to);
  target.id_ = source.id_;
  target.writes_ = source.writes_;
  target.reads_ = source.reads_;
  if (target.roles_.empty()) target.roles_ = source.roles_;
}

void StorageTable::ForgetValues() {
  ForgetDead();
  for (auto& [storage, state] : states_) state.ForgetValues();
}

void StorageTable::ForgetDead() {
  absl::erase_if(
      states_, [](const auto& entry) { return entry.second.owner_.expired(); });
  forget_at_ = states_.size() * 3 / 2 + 256;
}

}  // namespace nanhound
