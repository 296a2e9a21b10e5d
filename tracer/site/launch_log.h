// Triton, compiled graphs and extensions launch kernels that are no op, so the
// hook never sees them write a NaN. A log of the latest launches, with the
// pointers that each was given, lets a report name the kernel afterwards. It
// must name the right one or none.
#ifndef NANHOUND_TRACER_SITE_LAUNCH_LOG_H_
#define NANHOUND_TRACER_SITE_LAUNCH_LOG_H_

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/container/node_hash_map.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "tracer/base/locks.h"
#include "tracer/base/region.h"
#include "tracer/site/op_context.h"

namespace nanhound {

// Numbers ops and kernel launches in the order they begin. Thread-safe.
uint64_t NextSequenceNumber();

// A kernel launched outside any op.
struct ForeignLaunch {
  // Takes every word of a parameter that could be an address as a pointer.
  void AddParameter(const void* bytes, size_t size);

  uint64_t sequence = 0;
  const std::string* kernel = nullptr;  // It lives as long as the log.
  OpContext context;
  absl::InlinedVector<int64_t, 8> pointers;
  // Then it may have been given any pointer, as a CUDA graph may.
  bool has_unread_parameters = false;
};

// Thread-safe.
class LaunchLog {
 public:
  // The log of the process.
  static LaunchLog& Get();

  // `symbol` is the kernel's mangled name, and is copied.
  void AddForOp(uint64_t sequence, absl::string_view symbol);
  void AddForeign(ForeignLaunch launch, absl::string_view symbol);
  // As if it were launched now, with those pointers, by a rerun.
  void Repeat(ForeignLaunch launch);
  // For when launches go unlogged, so that no earlier one passes for the last.
  void ForgetForeign();

  // The demangled names of the kernels that an op launched.
  std::vector<std::string> KernelsOf(uint64_t sequence);
  // The last launch between two sequence numbers that was given a pointer into
  // `addresses`. If a later one has unread parameters, either may have written
  // there, and the result has an empty name and no context.
  std::optional<ForeignLaunch> LastToTouch(const Extent& addresses,
                                           uint64_t after, uint64_t before);
  std::optional<ForeignLaunch> LastForeign();
  // How many there have been, whether or not they are still in the log.
  uint64_t foreign_launches();

 private:
  const std::string* Intern(absl::string_view symbol)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(TableMutex());

  // By the symbol's text: the driver reuses its address once a module is gone.
  absl::node_hash_map<std::string, std::string> names_
      ABSL_GUARDED_BY(TableMutex());
  std::deque<std::pair<uint64_t, const std::string*>> for_ops_
      ABSL_GUARDED_BY(TableMutex());
  std::deque<ForeignLaunch> foreign_ ABSL_GUARDED_BY(TableMutex());
  uint64_t foreign_launches_ ABSL_GUARDED_BY(TableMutex()) = 0;
};

// Feeds the log from CUPTI's launch callbacks, if it is not doing so already.
// CUPTI takes one subscriber, so this fails while a profiler is attached, and
// after StopWatchingLaunches().
absl::Status WatchLaunches();
// Until the next WatchLaunches(), launches cost nothing and are not logged.
void PauseWatchingLaunches();
// Steps aside, for good. True if it was watching.
bool StopWatchingLaunches();

}  // namespace nanhound

#endif  // NANHOUND_TRACER_SITE_LAUNCH_LOG_H_
