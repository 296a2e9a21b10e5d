#include "proto/print/json.h"

#include <cmath>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/message.h"
#include "nlohmann/json.hpp"
#include "proto/base/file.h"
#include "proto/base/status_macros.h"

namespace nanhound {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// `index` is ignored unless the field is repeated.
Json ValueJson(const Message& message, const FieldDescriptor* field,
               int index) {
  const google::protobuf::Reflection& read = *message.GetReflection();
  const bool list = field->is_repeated();
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      return list ? read.GetRepeatedInt32(message, field, index)
                  : read.GetInt32(message, field);
    case FieldDescriptor::CPPTYPE_INT64:
      return list ? read.GetRepeatedInt64(message, field, index)
                  : read.GetInt64(message, field);
    case FieldDescriptor::CPPTYPE_UINT32:
      return list ? read.GetRepeatedUInt32(message, field, index)
                  : read.GetUInt32(message, field);
    case FieldDescriptor::CPPTYPE_UINT64:
      return list ? read.GetRepeatedUInt64(message, field, index)
                  : read.GetUInt64(message, field);
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return NumberJson(list ? read.GetRepeatedDouble(message, field, index)
                             : read.GetDouble(message, field));
    case FieldDescriptor::CPPTYPE_FLOAT:
      return NumberJson(list ? read.GetRepeatedFloat(message, field, index)
                             : read.GetFloat(message, field));
    case FieldDescriptor::CPPTYPE_BOOL:
      return list ? read.GetRepeatedBool(message, field, index)
                  : read.GetBool(message, field);
    case FieldDescriptor::CPPTYPE_ENUM:
      return absl::AsciiStrToLower(
          absl::StripPrefix((list ? read.GetRepeatedEnum(message, field, index)
                                  : read.GetEnum(message, field))
                                ->name(),
                            "KIND_"));
    case FieldDescriptor::CPPTYPE_STRING:
      return list ? read.GetRepeatedString(message, field, index)
                  : read.GetString(message, field);
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return MessageJson(list ? read.GetRepeatedMessage(message, field, index)
                              : read.GetMessage(message, field));
  }
  return nullptr;
}

Json FieldJson(const Message& message, const FieldDescriptor* field) {
  const google::protobuf::Reflection& read = *message.GetReflection();
  if (!field->is_repeated()) {
    if (field->has_presence() && !read.HasField(message, field)) return nullptr;
    return ValueJson(message, field, 0);
  }
  Json items = Json::array();
  for (int i = 0; i < read.FieldSize(message, field); ++i) {
    items.push_back(ValueJson(message, field, i));
  }
  if (!field->is_map()) return items;
  // Built in one go: inserting into an ordered_json searches all its keys.
  std::map<std::string, Json> sorted;
  for (const Json& entry : items) {
    sorted[TextAt(entry, "key")] = At(entry, "value");
  }
  return Json::object_t(sorted.begin(), sorted.end());
}

}  // namespace

Json NumberJson(double value) {
  if (std::isnan(value)) return "nan";
  if (std::isinf(value)) return value > 0 ? "inf" : "-inf";
  return value;
}

Json MessageJson(const Message& message) {
  const google::protobuf::Descriptor& type = *message.GetDescriptor();
  Json object = Json::object();
  for (int i = 0; i < type.field_count(); ++i) {
    object[std::string(type.field(i)->name())] =
        FieldJson(message, type.field(i));
  }
  return object;
}

std::string Dump(const Json& json) {
  return json.dump(/*indent=*/-1, ' ', /*ensure_ascii=*/true,
                   Json::error_handler_t::replace) +
         "\n";
}

std::string ErrorJson(const std::string& message) {
  return Dump({{"error", message}});
}

absl::StatusOr<Json> ReadJson(const std::string& path) {
  // Copying a Json recurses.
  constexpr int kMaxDepth = 32;
  NANHOUND_ASSIGN_OR_RETURN(const std::string text, ReadFile(path));
  bool too_deep = false;
  Json json = Json::parse(
      text,
      [&too_deep](int depth, Json::parse_event_t, Json&) {
        too_deep = too_deep || depth > kMaxDepth;
        return !too_deep;
      },
      /*allow_exceptions=*/false);
  if (too_deep || !json.is_object()) {
    return absl::DataLossError(absl::StrCat(path, " holds no JSON object"));
  }
  return json;
}

const Json& At(const Json& object, const std::string& key) {
  static const Json& null = *new Json();
  const auto member = object.find(key);
  return member == object.end() ? null : *member;
}

std::string TextAt(const Json& object, const std::string& key) {
  const Json& member = At(object, key);
  return member.is_string() ? member.get<std::string>() : "";
}

}  // namespace nanhound
