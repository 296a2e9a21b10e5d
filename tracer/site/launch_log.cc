#include "tracer/site/launch_log.h"

#include <c10/util/Type.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <utility>

#include "proto/base/text.h"

namespace nanhound {
namespace {

constexpr size_t kMaxLaunches = 16384;
constexpr size_t kMaxNameLength = 200;
constexpr size_t kMaxPointers = 512;
// The driver refuses a launch with more.
constexpr size_t kMaxParameterBytes = 32 << 10;

}  // namespace

uint64_t NextSequenceNumber() {
  static std::atomic<uint64_t> last = 0;
  return last.fetch_add(1, std::memory_order_relaxed) + 1;
}

void ForeignLaunch::AddParameter(const void* bytes, size_t size) {
  if (bytes == nullptr || size > kMaxParameterBytes) {
    has_unread_parameters = true;
    return;
  }
  for (size_t at = 0; at + sizeof(int64_t) <= size; at += sizeof(int64_t)) {
    int64_t word = 0;
    std::memcpy(&word, static_cast<const char*>(bytes) + at, sizeof(word));
    // Device memory lies above 4 GiB, in an address space of 48 bits.
    if (word >> 32 <= 0 || word >> 48 != 0) continue;
    if (pointers.size() == kMaxPointers) {
      has_unread_parameters = true;
      return;
    }
    pointers.push_back(word);
  }
}

LaunchLog& LaunchLog::Get() {
  static LaunchLog& log = *new LaunchLog;
  return log;
}

const std::string* LaunchLog::Intern(absl::string_view symbol) {
  const auto [entry, added] = names_.try_emplace(symbol);
  if (added) {
    entry->second = ValidUtf8(
        c10::demangle(entry->first.c_str()).substr(0, kMaxNameLength));
  }
  return &entry->second;
}

void LaunchLog::AddForOp(uint64_t sequence, absl::string_view symbol) {
  const Lock lock(TableMutex());
  if (for_ops_.size() == kMaxLaunches) for_ops_.pop_front();
  for_ops_.emplace_back(sequence, Intern(symbol));
}

void LaunchLog::AddForeign(ForeignLaunch launch, absl::string_view symbol) {
  const Lock lock(TableMutex());
  launch.kernel = Intern(symbol);
  if (foreign_.size() == kMaxLaunches) foreign_.pop_front();
  foreign_.push_back(std::move(launch));
  ++foreign_launches_;
}

void LaunchLog::Repeat(ForeignLaunch launch) {
  const Lock lock(TableMutex());
  launch.sequence = NextSequenceNumber();
  if (foreign_.size() == kMaxLaunches) foreign_.pop_front();
  foreign_.push_back(std::move(launch));
}

void LaunchLog::ForgetForeign() {
  const Lock lock(TableMutex());
  foreign_.clear();
}

std::vector<std::string> LaunchLog::KernelsOf(uint64_t sequence) {
  const Lock lock(TableMutex());
  std::vector<std::string> kernels;
  for (const auto& [op, name] : for_ops_) {
    if (op == sequence) kernels.push_back(*name);
  }
  return kernels;
}

std::optional<ForeignLaunch> LaunchLog::LastToTouch(const Extent& addresses,
                                                    uint64_t after,
                                                    uint64_t before) {
  const Lock lock(TableMutex());
  const auto points_there = [&](int64_t pointer) {
    return addresses.Contains({pointer, pointer + 1});
  };
  bool in_doubt = false;
  for (auto launch = foreign_.rbegin();
       launch != foreign_.rend() && launch->sequence > after; ++launch) {
    if (launch->sequence >= before) continue;
    if (std::any_of(launch->pointers.begin(), launch->pointers.end(),
                    points_there)) {
      return in_doubt ? ForeignLaunch{launch->sequence, Intern("")} : *launch;
    }
    in_doubt |= launch->has_unread_parameters;
  }
  return std::nullopt;
}

std::optional<ForeignLaunch> LaunchLog::LastForeign() {
  const Lock lock(TableMutex());
  if (foreign_.empty()) return std::nullopt;
  return foreign_.back();
}

uint64_t LaunchLog::foreign_launches() {
  const Lock lock(TableMutex());
  return foreign_launches_;
}

}  // namespace nanhound
