#ifndef NANHOUND_PROTO_IO_RECORD_CODEC_H_
#define NANHOUND_PROTO_IO_RECORD_CODEC_H_

#include <cstddef>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "proto/trace.pb.h"

namespace nanhound {

inline constexpr size_t kMaxRecordBytes = 64 << 20;
inline constexpr int kMaxRecordDepth = 64;
// Messages and strings. Two bytes on disk can be a few hundred in memory, so
// the size alone would be a weak bound.
inline constexpr int kMaxRecordParts = 4 << 20;

// Makes every string field, at any depth, valid UTF-8.
void RepairText(google::protobuf::Message& message);

// Fails if the record is over a limit, so that what is written can be read.
// Text that is not UTF-8 is repaired. Logs nothing.
absl::StatusOr<std::string> EncodeRecord(pb::Record record);

// Checks the limits before it allocates. Logs nothing.
absl::StatusOr<pb::Record> DecodeRecord(absl::string_view bytes);

}  // namespace nanhound

#endif  // NANHOUND_PROTO_IO_RECORD_CODEC_H_
