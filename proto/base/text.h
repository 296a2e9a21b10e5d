#ifndef NANHOUND_PROTO_BASE_TEXT_H_
#define NANHOUND_PROTO_BASE_TEXT_H_

#include <string>

#include "absl/strings/string_view.h"
#include "proto/trace.pb.h"

namespace nanhound {

// With invalid bytes replaced, as a protobuf string field requires.
std::string ValidUtf8(absl::string_view bytes);

// Safe for a terminal: valid UTF-8 in which control characters, line ends and
// bidirectional overrides among them, are written as escapes.
std::string Printable(absl::string_view text);

// The words of the JSON output: "forward", "bad_input", "incident".
absl::string_view Name(pb::Phase phase);
absl::string_view Name(pb::Kind kind);
absl::string_view Name(pb::Severity severity);

// Overflow, inf, nan or bad_input: an incident of these kinds exits with 3.
bool IsNumeric(pb::Kind kind);

// "train.py" for "src/train.py".
absl::string_view BaseName(absl::string_view path);

// "train.py:21", printable; empty if the frame has no file.
std::string Place(const pb::Frame& frame);

// "aten::add" for "aten::add_" too.
absl::string_view OpFamily(absl::string_view op);

}  // namespace nanhound

#endif  // NANHOUND_PROTO_BASE_TEXT_H_
