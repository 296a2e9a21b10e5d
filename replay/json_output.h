#ifndef NANHOUND_REPLAY_JSON_OUTPUT_H_
#define NANHOUND_REPLAY_JSON_OUTPUT_H_

#include <string>

#include "absl/strings/string_view.h"
#include "proto/trace.pb.h"
#include "replay/bisect.h"
#include "replay/cause.h"

// Each is one JSON object in ASCII, with a line end. docs/replay.md lists the
// fields.
namespace nanhound::replay {

std::string DiagnosisJson(const pb::Slice& slice, const Diagnosis& diagnosis);
std::string BisectionJson(const Bisection& bisection);
std::string ErrorJson(absl::string_view message);

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_JSON_OUTPUT_H_
