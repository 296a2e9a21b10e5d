#include "proto/io/trace_writer.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "google/protobuf/io/coded_stream.h"
#include "proto/base/file.h"
#include "proto/base/status_macros.h"
#include "proto/base/text.h"
#include "proto/io/framing.h"
#include "proto/io/record_codec.h"

namespace nanhound {
namespace {

// The tag and the length that start a message or bytes field.
std::string FieldStart(uint32_t number, uint32_t length) {
  using google::protobuf::io::CodedOutputStream;
  constexpr uint32_t kLengthDelimited = 2;
  uint8_t bytes[10];
  uint8_t* end =
      CodedOutputStream::WriteTagToArray(number << 3 | kLengthDelimited, bytes);
  end = CodedOutputStream::WriteVarint32ToArray(length, end);
  return {bytes, end};
}

// A chunk's record up to its data, which is then written without a copy.
std::string ChunkPrefix(const FrameHeader& header) {
  pb::Chunk chunk;
  chunk.set_blob(header.blob);
  chunk.set_offset(header.blob_offset);
  chunk.set_blob_bytes(header.blob_bytes);
  const std::string fields =
      chunk.SerializeAsString() +
      FieldStart(pb::Chunk::kDataFieldNumber, header.data_bytes);
  return FieldStart(pb::Record::kChunkFieldNumber,
                    fields.size() + header.data_bytes) +
         fields;
}

}  // namespace

absl::StatusOr<std::unique_ptr<TraceWriter>> TraceWriter::Create(
    const std::string& path) {
  const int fd =
      open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  if (const int error = errno; fd < 0) {
    return absl::ErrnoToStatus(error,
                               absl::StrCat("cannot create ", Printable(path)));
  }
  auto writer = absl::WrapUnique(new TraceWriter(fd));
  if (absl::Status status = writer->Append(Preamble()); !status.ok()) {
    unlink(path.c_str());
    return status;
  }
  return writer;
}

TraceWriter::~TraceWriter() { close(fd_); }

absl::Status TraceWriter::Write(const pb::Record& record) {
  if (record.has_chunk()) {
    return absl::InvalidArgumentError("chunks are written by WriteBlob");
  }
  NANHOUND_ASSIGN_OR_RETURN(const std::string payload, EncodeRecord(record));
  const FrameHeader header = {
      .payload_bytes = static_cast<uint32_t>(payload.size()),
      .payload_checksum = PayloadChecksum(payload)};
  const uint64_t start = size_;
  return RollBackIfFailed(Append(EncodeFrameHeader(header, start) + payload),
                          start);
}

absl::StatusOr<uint64_t> TraceWriter::WriteBlob(absl::string_view bytes) {
  const uint64_t blob = ++last_blob_;
  const uint64_t start = size_;
  NANHOUND_RETURN_IF_ERROR(RollBackIfFailed(AppendChunks(blob, bytes), start));
  return blob;
}

absl::Status TraceWriter::Append(absl::string_view bytes) {
  NANHOUND_RETURN_IF_ERROR(WriteAt(fd_, size_, bytes));
  size_ += bytes.size();
  return absl::OkStatus();
}

absl::Status TraceWriter::AppendChunks(uint64_t blob, absl::string_view bytes) {
  FrameHeader header = {.blob = blob, .blob_bytes = bytes.size()};
  do {
    const absl::string_view data =
        bytes.substr(header.blob_offset, kChunkBytes);
    header.data_bytes = data.size();
    const std::string prefix = ChunkPrefix(header);
    header.payload_bytes = prefix.size() + data.size();
    header.payload_checksum = PayloadChecksum(prefix, data);
    NANHOUND_RETURN_IF_ERROR(Append(EncodeFrameHeader(header, size_) + prefix));
    NANHOUND_RETURN_IF_ERROR(Append(data));
    header.blob_offset += data.size();
  } while (header.blob_offset < bytes.size());
  return absl::OkStatus();
}

absl::Status TraceWriter::RollBackIfFailed(absl::Status status, uint64_t size) {
  if (status.ok()) return status;
  size_ = size;
  if (ftruncate(fd_, size) == 0) return status;
  // Later records overwrite the remains, and the reader skips what is left.
  return {status.code(),
          absl::StrCat(status.message(), "; a part of the record remains")};
}

}  // namespace nanhound
