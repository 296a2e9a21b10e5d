#ifndef NANHOUND_TRACER_BASE_COVERAGE_H_
#define NANHOUND_TRACER_BASE_COVERAGE_H_

#include <cstdint>
#include <map>
#include <string>

#include "absl/strings/string_view.h"
#include "proto/trace.pb.h"

namespace nanhound {

// Counts what was checked, and what was not. Guarded by the Tracer's lock.
class Coverage {
 public:
  // Something that the tracer cannot see.
  void Miss(absl::string_view what, absl::string_view remedy = "",
            uint64_t count = 1);
  // Something that went wrong inside the tracer. The first is told on stderr.
  void Fault(absl::string_view what, absl::string_view cause);

  pb::Coverage ToProto() const;

  uint64_t written_bytes = 0;
  uint64_t scanned_bytes = 0;
  uint64_t copied_bytes = 0;
  uint64_t peak_window_bytes = 0;

 private:
  std::map<std::string, pb::Coverage::Gap, std::less<>> gaps_;
  bool warned_ = false;
};

// Writes a line to stderr, with no buffering and no signal.
void Tell(absl::string_view message);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_BASE_COVERAGE_H_
