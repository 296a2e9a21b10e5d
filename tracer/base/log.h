#ifndef NANHOUND_TRACER_BASE_LOG_H_
#define NANHOUND_TRACER_BASE_LOG_H_

#include "absl/strings/string_view.h"

namespace nanhound {

// Writes a line to stderr, with no buffering and no signal. Thread-safe.
void Tell(absl::string_view message);

}  // namespace nanhound

#endif  // NANHOUND_TRACER_BASE_LOG_H_
