// What all of nanhound's JSON output has in common. JSON has no NaN, and
// terminals obey control characters, so neither is written as it is.
#ifndef NANHOUND_PROTO_PRINT_JSON_H_
#define NANHOUND_PROTO_PRINT_JSON_H_

#include <string>

#include "absl/status/statusor.h"
#include "nlohmann/json_fwd.hpp"

namespace google::protobuf {
class Message;
}  // namespace google::protobuf

namespace nanhound {

using Json = nlohmann::ordered_json;

// A number, or "nan", "inf" or "-inf".
Json NumberJson(double value);

// Every field under its name in the schema. Unlike protobuf's own mapping, it
// keeps 64-bit integers as numbers, writes enums in lower case, and gives null
// for a field that is absent.
Json MessageJson(const google::protobuf::Message& message);

// Pure ASCII, so that no control character reaches a terminal, with a line end.
std::string Dump(const Json& json);

// The line {"error": message}.
std::string ErrorJson(const std::string& message);

// Fails unless the file holds an object of modest depth.
absl::StatusOr<Json> ReadJson(const std::string& path);

// For JSON of unknown shape: null or "" if `object` has no such member.
const Json& At(const Json& object, const std::string& key);
std::string TextAt(const Json& object, const std::string& key);

}  // namespace nanhound

#endif  // NANHOUND_PROTO_PRINT_JSON_H_
