#ifndef NANHOUND_TRACER_OPS_WORD_SET_H_
#define NANHOUND_TRACER_OPS_WORD_SET_H_

#include "absl/strings/str_split.h"
#include "absl/strings/string_view.h"

namespace nanhound {

// Whether `word` is among the space-separated `words`. It takes linear time, so
// hot paths keep the answer.
inline bool IsOneOf(absl::string_view word, absl::string_view words) {
  for (absl::string_view candidate : absl::StrSplit(words, ' ')) {
    if (candidate == word) return true;
  }
  return false;
}

}  // namespace nanhound

#endif  // NANHOUND_TRACER_OPS_WORD_SET_H_
