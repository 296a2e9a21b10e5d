#include "proto/io/trace_writer.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/strings/ascii.h"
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

// A frame that holds `record`, and is valid at `file_offset`.
absl::StatusOr<std::string> RecordFrame(const pb::Record& record,
                                        uint64_t file_offset) {
  NANHOUND_ASSIGN_OR_RETURN(const std::string payload, EncodeRecord(record));
  const FrameHeader header = {
      .payload_bytes = static_cast<uint32_t>(payload.size()),
      .payload_checksum = PayloadChecksum(payload)};
  return EncodeFrameHeader(header, file_offset) + payload;
}

// Always of the same size, so that one can overwrite another.
pb::Record WriteErrorRecord(absl::string_view cause) {
  constexpr size_t kCauseBytes = 120;
  std::string text(cause);
  text.resize(kCauseBytes, ' ');
  for (char& c : text) {
    if (!absl::ascii_isprint(c)) c = '?';
  }
  pb::Record record;
  record.set_write_error(std::move(text));
  return record;
}

}  // namespace

absl::StatusOr<std::unique_ptr<TraceWriter>> TraceWriter::Create(
    const std::string& path) {
  const int fd = OpenDescriptor(path, O_WRONLY | O_CREAT | O_EXCL);
  if (const int error = errno; fd < 0) {
    return absl::ErrnoToStatus(error,
                               absl::StrCat("cannot create ", Printable(path)));
  }
  auto writer = absl::WrapUnique(new TraceWriter(path, fd));
  if (absl::Status status = writer->Append(Preamble()); !status.ok()) {
    unlink(path.c_str());
    return status;
  }
  return writer;
}

TraceWriter::TraceWriter(std::string path, int fd)
    : path_(std::move(path)), fd_(fd) {
  fstat(fd_, &identity_);
}

TraceWriter::~TraceWriter() {
  if (OwnsDescriptor()) close(fd_);
}

bool TraceWriter::OwnsDescriptor() const {
  struct stat now = {};
  return fstat(fd_, &now) == 0 && now.st_dev == identity_.st_dev &&
         now.st_ino == identity_.st_ino;
}

absl::Status TraceWriter::ReopenIfClosed() {
  if (OwnsDescriptor()) return absl::OkStatus();
  fd_ = OpenDescriptor(path_, O_WRONLY | O_NOFOLLOW | O_NONBLOCK);
  if (fd_ < 0) return absl::ErrnoToStatus(errno, "cannot open the file again");
  if (OwnsDescriptor()) return absl::OkStatus();
  close(std::exchange(fd_, -1));
  return absl::DataLossError("the file was replaced by another");
}

absl::Status TraceWriter::Write(const pb::Record& record) {
  if (record.has_chunk()) {
    return absl::InvalidArgumentError("chunks are written by WriteBlob");
  }
  NANHOUND_RETURN_IF_ERROR(ReopenIfClosed());
  const uint64_t start = size_;
  NANHOUND_ASSIGN_OR_RETURN(const std::string frame,
                            RecordFrame(record, start));
  return RollBackIfFailed(Append(frame), start);
}

absl::Status TraceWriter::ReserveWriteError() {
  const uint64_t start = size_;
  NANHOUND_RETURN_IF_ERROR(Write(WriteErrorRecord("")));
  write_error_offset_ = start;
  return absl::OkStatus();
}

absl::Status TraceWriter::NoteWriteError(absl::string_view cause) {
  if (write_error_offset_ == 0) {
    return absl::FailedPreconditionError("no room was reserved for the error");
  }
  NANHOUND_RETURN_IF_ERROR(ReopenIfClosed());
  NANHOUND_ASSIGN_OR_RETURN(
      const std::string frame,
      RecordFrame(WriteErrorRecord(cause), write_error_offset_));
  return WriteAt(fd_, write_error_offset_, frame);
}

absl::StatusOr<uint64_t> TraceWriter::WriteBlob(absl::string_view bytes) {
  NANHOUND_RETURN_IF_ERROR(ReopenIfClosed());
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
