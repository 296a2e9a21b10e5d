// The public JSON of `nanhound replay`, whose fields docs/replay.md lists. They
// are released, so they are spelt out here and do not follow the schema.
#ifndef NANHOUND_PROTO_PRINT_REPLAY_JSON_H_
#define NANHOUND_PROTO_PRINT_REPLAY_JSON_H_

#include <string>

#include "proto/print/json.h"
#include "proto/replay.pb.h"

namespace nanhound {

// The version of the JSON that `replay` and `bisect` print.
inline constexpr int kReplaySchema = 1;

// Requires that `replay.origin` and `replay.divergence` are rows of it.
Json ReplayJson(const pb::Replay& replay);

// {"schema": 1, "error": message}.
Json ReplayErrorJson(const std::string& message);

// {op, phase, module, source, frame}.
Json ShortSiteJson(const pb::Site& site);

Json RemediesJson(const google::protobuf::RepeatedPtrField<pb::Remedy>& all);

}  // namespace nanhound

#endif  // NANHOUND_PROTO_PRINT_REPLAY_JSON_H_
