#ifndef NANHOUND_PROTO_NAMES_H_
#define NANHOUND_PROTO_NAMES_H_

// The tracer, the command and replay must call a phase, a kind, a place or an
// op by the same name. A returned view is of a constant, or of the argument.

#include <string>

#include "absl/strings/string_view.h"
#include "proto/trace.pb.h"

namespace nanhound {

// The words of the JSON output: "forward", "bad_input", "incident".
absl::string_view Name(pb::Phase phase);
absl::string_view Name(pb::Kind kind);
absl::string_view Name(pb::Severity severity);
std::string Name(pb::Series::Measure measure);

// Overflow, inf, nan or bad_input: an incident of these kinds exits with 3.
bool IsNumeric(pb::Kind kind);
// Else a finding's site is only where the damage was first seen.
bool HasOrigin(pb::Kind kind);

// Whether its slice, if it has one, is a whole step, for `compare`.
bool HoldsStep(pb::Kind kind);

// Else it is of an optimizer.
bool IsOfModule(pb::Series::Measure measure);

// "train.py:21", printable; empty if the frame has no file.
std::string Place(const pb::Frame& frame);

// "aten::add" for "aten::add_" too.
absl::string_view OpFamily(absl::string_view op);

// "add" for "aten::add", "aten::add_" and "aten::_foreach_add_". Outside aten,
// the name keeps its namespace.
std::string StemOf(absl::string_view op);

}  // namespace nanhound

#endif  // NANHOUND_PROTO_NAMES_H_
