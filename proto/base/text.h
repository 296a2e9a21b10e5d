#ifndef NANHOUND_PROTO_BASE_TEXT_H_
#define NANHOUND_PROTO_BASE_TEXT_H_

#include <string>

#include "absl/strings/string_view.h"

namespace nanhound {

// With invalid bytes replaced, as a protobuf string field requires.
std::string ValidUtf8(absl::string_view bytes);

// Safe for a terminal: valid UTF-8 in which control characters, line ends and
// bidirectional overrides among them, are written as escapes.
std::string Printable(absl::string_view text);

// "train.py" for "src/train.py".
absl::string_view BaseName(absl::string_view path);

}  // namespace nanhound

#endif  // NANHOUND_PROTO_BASE_TEXT_H_
