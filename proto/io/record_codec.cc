#include "proto/io/record_codec.h"

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/wire_format_lite.h"
#include "proto/base/status_macros.h"
#include "proto/base/text.h"
#include "utf8.h"

namespace nanhound {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using Wire = google::protobuf::internal::WireFormatLite;

absl::Status Malformed() {
  return absl::DataLossError("the record is malformed");
}

absl::Status OverLimit(size_t limit, absl::string_view unit) {
  return absl::ResourceExhaustedError(
      absl::StrCat("the record is over the limit of ", limit, " ", unit));
}

// Walks the wire format without building anything. It checks text too, since
// protobuf's parser logs bad UTF-8 and can only be silenced process-wide.
absl::Status CheckMessage(absl::string_view bytes, const Descriptor& type,
                          int depth, int& parts) {
  if (depth > kMaxRecordDepth) {
    return OverLimit(kMaxRecordDepth, "levels of nesting");
  }
  google::protobuf::io::CodedInputStream input(
      reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size());
  while (static_cast<size_t>(input.CurrentPosition()) < bytes.size()) {
    const uint32_t tag = input.ReadTag();
    const Wire::WireType wire_type = Wire::GetTagWireType(tag);
    if (wire_type == Wire::WIRETYPE_START_GROUP) return Malformed();
    if (wire_type != Wire::WIRETYPE_LENGTH_DELIMITED) {
      if (!Wire::SkipField(&input, tag)) return Malformed();
      continue;
    }
    if (++parts > kMaxRecordParts) {
      return OverLimit(kMaxRecordParts, "messages and strings");
    }
    int length = 0;
    if (!input.ReadVarintSizeAsInt(&length)) return Malformed();
    const absl::string_view value =
        bytes.substr(input.CurrentPosition(), length);
    if (!input.Skip(length)) return Malformed();
    const FieldDescriptor* field =
        type.FindFieldByNumber(Wire::GetTagFieldNumber(tag));
    if (field == nullptr) continue;
    if (field->type() == FieldDescriptor::TYPE_MESSAGE) {
      NANHOUND_RETURN_IF_ERROR(
          CheckMessage(value, *field->message_type(), depth + 1, parts));
    } else if (field->type() == FieldDescriptor::TYPE_STRING &&
               !utf8::is_valid(value.begin(), value.end())) {
      return absl::DataLossError("the record holds text that is not UTF-8");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckRecord(absl::string_view bytes) {
  int parts = 0;
  return CheckMessage(bytes, *pb::Record::descriptor(), 1, parts);
}

}  // namespace

void RepairText(Message& message) {
  const auto& reflection = *message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    const bool is_message = field->type() == FieldDescriptor::TYPE_MESSAGE;
    if (!is_message && field->type() != FieldDescriptor::TYPE_STRING) continue;
    if (field->is_repeated()) {
      for (int i = 0; i < reflection.FieldSize(message, field); ++i) {
        if (is_message) {
          RepairText(*reflection.MutableRepeatedMessage(&message, field, i));
        } else {
          reflection.SetRepeatedString(
              &message, field, i,
              ValidUtf8(reflection.GetRepeatedString(message, field, i)));
        }
      }
    } else if (is_message) {
      RepairText(*reflection.MutableMessage(&message, field));
    } else {
      reflection.SetString(&message, field,
                           ValidUtf8(reflection.GetString(message, field)));
    }
  }
}

absl::StatusOr<std::string> EncodeRecord(pb::Record record) {
  RepairText(record);
  if (record.ByteSizeLong() > kMaxRecordBytes) {
    return OverLimit(kMaxRecordBytes, "bytes");
  }
  std::string bytes = record.SerializeAsString();
  NANHOUND_RETURN_IF_ERROR(CheckRecord(bytes));
  return bytes;
}

absl::StatusOr<pb::Record> DecodeRecord(absl::string_view bytes) {
  if (bytes.size() > kMaxRecordBytes) {
    return OverLimit(kMaxRecordBytes, "bytes");
  }
  NANHOUND_RETURN_IF_ERROR(CheckRecord(bytes));
  pb::Record record;
  if (!record.ParseFromArray(bytes.data(), bytes.size())) return Malformed();
  return record;
}

}  // namespace nanhound
