// A NaN that the program reads leaves the tape: it is logged, averaged in
// Python, saved as a black image, or makes a check raise. The hook and the
// front end put a check of type ESCAPE on the tape for each such read. This
// decides which of them to report, and remembers the last for FailureAnalyzer.
#ifndef NANHOUND_TRACER_DAMAGE_ESCAPES_H_
#define NANHOUND_TRACER_DAMAGE_ESCAPES_H_

#include <cstdint>
#include <optional>

#include "tracer/finding/finding_builder.h"
#include "tracer/tape/tape.h"

namespace nanhound {

// Guarded by the Tracer's lock.
class Escapes {
 public:
  // For each op and check as it settles. It gives a warning, or an incident if
  // the program has dropped too many losses in a row.
  std::optional<FindingRequest> Follow(const Op& op);

  // What the program has just read, if that was on a chain. Else null.
  const ValueOnChain* just_read() const {
    return ops_left_ > 0 ? &read_ : nullptr;
  }

 private:
  std::optional<FindingRequest> OnRead(const Op& check, const Operand& input);

  ValueOnChain read_;
  int ops_left_ = 0;  // Until `read_` is no longer recent.
  int lost_losses_ = 0;
  uint64_t last_lost_birth_ = 0;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_DAMAGE_ESCAPES_H_
