#ifndef NANHOUND_TRACER_SITE_LAUNCH_LOG_H_
#define NANHOUND_TRACER_SITE_LAUNCH_LOG_H_

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "tracer/base/region.h"
#include "tracer/site/op_context.h"

namespace nanhound {

// Numbers ops and kernel launches in the order they begin. Thread-safe.
uint64_t NextSequenceNumber();

// A kernel launched outside any op.
struct ForeignLaunch {
  uint64_t sequence = 0;
  const std::string* kernel = nullptr;
  OpContext context;
  absl::InlinedVector<int64_t, 8> pointers;  // Whatever may be one.
};

// The latest kernel launches of the process. Thread-safe.
class LaunchLog {
 public:
  static LaunchLog& Get();

  // `symbol` must stand for one name as long as the process lives.
  void AddForOp(uint64_t sequence, const char* symbol);
  void AddForeign(ForeignLaunch launch, const char* symbol);

  // Demangled.
  std::vector<std::string> KernelsOf(uint64_t sequence);
  // The last launch between two sequence numbers that was given a pointer into
  // `addresses`.
  std::optional<ForeignLaunch> LastToTouch(const Extent& addresses,
                                           uint64_t after, uint64_t before);
  std::optional<ForeignLaunch> LastForeign();
  uint64_t foreign_launches();

 private:
  const std::string* Intern(const char* symbol);

  absl::flat_hash_map<const char*, const std::string*> names_;
  std::deque<std::pair<uint64_t, const std::string*>> for_ops_;
  std::deque<ForeignLaunch> foreign_;
  uint64_t foreign_launches_ = 0;
};

// Feeds the log from CUPTI's launch callbacks, if it is not doing so already.
// CUPTI takes one subscriber, so this fails while a profiler is attached, and
// after StopWatchingLaunches().
absl::Status WatchLaunches();
// Steps aside, for good. True if it was watching.
bool StopWatchingLaunches();

}  // namespace nanhound

#endif  // NANHOUND_TRACER_SITE_LAUNCH_LOG_H_
