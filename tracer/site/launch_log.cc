#include "tracer/site/launch_log.h"

#include <c10/util/Type.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>

#include "proto/base/text.h"
#include "tracer/base/locks.h"

namespace nanhound {
namespace {

constexpr size_t kMaxLaunches = 16384;
constexpr size_t kLongestName = 200;

}  // namespace

uint64_t NextSequenceNumber() {
  static std::atomic<uint64_t> last = 0;
  return last.fetch_add(1, std::memory_order_relaxed) + 1;
}

LaunchLog& LaunchLog::Get() {
  static LaunchLog& log = *new LaunchLog;
  return log;
}

const std::string* LaunchLog::Intern(const char* symbol) {
  const std::string*& name = names_[symbol];
  if (name == nullptr) {
    name = new std::string(
        ValidUtf8(c10::demangle(symbol).substr(0, kLongestName)));
  }
  return name;
}

void LaunchLog::AddForOp(uint64_t sequence, const char* symbol) {
  const std::lock_guard lock(TableMutex());
  if (for_ops_.size() == kMaxLaunches) for_ops_.pop_front();
  for_ops_.emplace_back(sequence, Intern(symbol));
}

void LaunchLog::AddForeign(ForeignLaunch launch, const char* symbol) {
  const std::lock_guard lock(TableMutex());
  launch.kernel = Intern(symbol);
  if (foreign_.size() == kMaxLaunches) foreign_.pop_front();
  foreign_.push_back(std::move(launch));
  ++foreign_launches_;
}

std::vector<std::string> LaunchLog::KernelsOf(uint64_t sequence) {
  const std::lock_guard lock(TableMutex());
  std::vector<std::string> kernels;
  for (const auto& [op, name] : for_ops_) {
    if (op == sequence) kernels.push_back(*name);
  }
  return kernels;
}

std::optional<ForeignLaunch> LaunchLog::LastToTouch(const Extent& addresses,
                                                    uint64_t after,
                                                    uint64_t before) {
  const std::lock_guard lock(TableMutex());
  for (auto launch = foreign_.rbegin();
       launch != foreign_.rend() && launch->sequence > after; ++launch) {
    if (launch->sequence < before &&
        std::any_of(launch->pointers.begin(), launch->pointers.end(),
                    [&](int64_t pointer) {
                      return addresses.Contains({pointer, pointer + 1});
                    })) {
      return *launch;
    }
  }
  return std::nullopt;
}

std::optional<ForeignLaunch> LaunchLog::LastForeign() {
  const std::lock_guard lock(TableMutex());
  if (foreign_.empty()) return std::nullopt;
  return foreign_.back();
}

uint64_t LaunchLog::foreign_launches() {
  const std::lock_guard lock(TableMutex());
  return foreign_launches_;
}

}  // namespace nanhound
