#include "proto/io/trace_reader.h"

#include <algorithm>
#include <filesystem>
#include <optional>
#include <system_error>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/memory/memory.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "proto/base/file.h"
#include "proto/base/status_macros.h"
#include "proto/base/text.h"
#include "proto/io/framing.h"
#include "proto/io/record_codec.h"

namespace nanhound {
namespace {

constexpr size_t kWindowBytes = 4096;
constexpr uint64_t kMaxListedProblems = 10;

struct ChunkPlace {
  uint64_t payload_offset = 0;
  uint64_t checksum = 0;
  uint32_t prefix_bytes = 0;
  uint32_t data_bytes = 0;
};

struct Blob {
  uint64_t bytes = 0;
  uint64_t bytes_found = 0;
  bool broken = false;  // Its chunks skip, overlap or disagree on the size.
  std::vector<ChunkPlace> chunks;
};

}  // namespace

struct TraceReader::Blobs {
  absl::StatusOr<const Blob*> FindWhole(uint64_t id) const {
    const auto found = by_id.find(id);
    if (found == by_id.end()) {
      return absl::NotFoundError(
          absl::StrCat("blob ", id, " is missing from the trace"));
    }
    const Blob& blob = found->second;
    if (blob.broken || blob.bytes_found != blob.bytes) {
      return absl::DataLossError(
          absl::StrCat("a part of blob ", id, " is missing from the trace"));
    }
    return &blob;
  }

  std::string absolute_path;
  absl::flat_hash_map<uint64_t, Blob> by_id;
};

// One pass over the frames of a file, which fills in its reader.
class TraceReader::Loader {
 public:
  Loader(TraceReader& reader, const InputFile& file)
      : reader_(reader), file_(file) {}

  void Load() {
    while (offset_ < file_.size()) {
      if (const absl::Status status = LoadFrame(); !status.ok()) {
        NoteProblem(absl::StrCat("cannot be read from byte ", offset_,
                                 " on: ", status.message()));
        break;
      }
    }
    if (!has_header_) NoteProblem("has no header record");
    if (!write_error_.empty()) AddWriteErrorGap();
    if (problem_count_ > kMaxListedProblems) {
      ListProblem(absl::StrCat("has ", problem_count_ - kMaxListedProblems,
                               " more problems"));
    }
  }

 private:
  // Fails only if nothing further can be read.
  absl::Status LoadFrame() {
    NANHOUND_ASSIGN_OR_RETURN(const absl::string_view bytes, Peek(offset_));
    if (bytes.size() < kFrameHeaderBytes) return SkipTruncatedEnd();
    const std::optional<FrameHeader> header = DecodeFrameHeader(bytes, offset_);
    if (!header.has_value()) return SkipToNextFrame();
    const uint64_t payload_offset = offset_ + kFrameHeaderBytes;
    if (header->payload_bytes > file_.size() - payload_offset) {
      return SkipTruncatedEnd();
    }
    const absl::Status status = header->blob != 0
                                    ? IndexChunk(*header, payload_offset)
                                    : LoadRecord(*header, payload_offset);
    if (!status.ok()) {
      NoteProblem(absl::StrCat("has a corrupt record at byte ", offset_, ": ",
                               status.message()));
    }
    offset_ = payload_offset + header->payload_bytes;
    return absl::OkStatus();
  }

  // The file from `offset`: at least a frame header, unless it ends first.
  // Offsets never go back.
  absl::StatusOr<absl::string_view> Peek(uint64_t offset) {
    if (offset + kFrameHeaderBytes > window_offset_ + window_.size()) {
      window_offset_ = offset;
      window_.resize(std::min<uint64_t>(kWindowBytes, file_.size() - offset));
      NANHOUND_RETURN_IF_ERROR(file_.ReadAt(offset, absl::MakeSpan(window_)));
    }
    return absl::string_view(window_).substr(offset - window_offset_);
  }

  absl::Status SkipTruncatedEnd() {
    NoteProblem(absl::StrCat("is truncated: the record at byte ", offset_,
                             " is incomplete"));
    offset_ = file_.size();
    return absl::OkStatus();
  }

  absl::Status SkipToNextFrame() {
    NANHOUND_ASSIGN_OR_RETURN(const uint64_t next, FindFrame(offset_ + 1));
    NoteProblem(absl::StrCat("is corrupt from byte ", offset_, " to ", next,
                             ", which was skipped"));
    offset_ = next;
    return absl::OkStatus();
  }

  // The first valid header at or after `offset`, or the end of the file.
  absl::StatusOr<uint64_t> FindFrame(uint64_t offset) {
    while (offset + kFrameHeaderBytes <= file_.size()) {
      NANHOUND_ASSIGN_OR_RETURN(const absl::string_view bytes, Peek(offset));
      if (DecodeFrameHeader(bytes, offset).has_value()) return offset;
      // A marker may straddle the end of the window.
      offset += std::min(bytes.find(kSyncMarker, 1),
                         bytes.size() - kSyncMarker.size() + 1);
    }
    return file_.size();
  }

  absl::Status IndexChunk(const FrameHeader& header, uint64_t payload_offset) {
    if (header.data_bytes > header.payload_bytes ||
        header.payload_bytes - header.data_bytes > kMaxChunkPrefixBytes) {
      return absl::DataLossError("the chunk's sizes disagree");
    }
    Blob& blob = reader_.blobs_->by_id[header.blob];
    if (blob.chunks.empty()) blob.bytes = header.blob_bytes;
    blob.broken |= header.blob_bytes != blob.bytes ||
                   header.blob_offset != blob.bytes_found;
    blob.bytes_found += header.data_bytes;
    blob.chunks.push_back(
        {.payload_offset = payload_offset,
         .checksum = header.payload_checksum,
         .prefix_bytes = header.payload_bytes - header.data_bytes,
         .data_bytes = header.data_bytes});
    return absl::OkStatus();
  }

  absl::Status LoadRecord(const FrameHeader& header, uint64_t payload_offset) {
    if (header.payload_bytes > kMaxRecordBytes) {
      return absl::ResourceExhaustedError(absl::StrCat(
          "the record is over the limit of ", kMaxRecordBytes, " bytes"));
    }
    std::string payload(header.payload_bytes, '\0');
    NANHOUND_RETURN_IF_ERROR(
        file_.ReadAt(payload_offset, absl::MakeSpan(payload)));
    if (PayloadChecksum(payload) != header.payload_checksum) {
      return absl::DataLossError("its checksum does not match");
    }
    NANHOUND_ASSIGN_OR_RETURN(pb::Record record, DecodeRecord(payload));
    switch (record.body_case()) {
      case pb::Record::kHeader:
        if (has_header_) return absl::DataLossError("it is a second header");
        has_header_ = true;
        reader_.header_ = std::move(*record.mutable_header());
        break;
      case pb::Record::kFinding:
        reader_.findings_.push_back(std::move(*record.mutable_finding()));
        break;
      case pb::Record::kSummary:
        reader_.summary_ = std::move(*record.mutable_summary());
        break;
      case pb::Record::kWriteError:
        write_error_ =
            std::string(absl::StripAsciiWhitespace(record.write_error()));
        break;
      case pb::Record::kChunk:
        return absl::DataLossError("the chunk belongs to no blob");
      case pb::Record::BODY_NOT_SET:
        break;  // A kind of record from a later schema.
    }
    return absl::OkStatus();
  }

  void AddWriteErrorGap() {
    pb::Coverage::Gap& gap =
        *reader_.summary_.mutable_coverage()->add_unchecked();
    gap.set_what(absl::StrCat("what could not be saved to the trace (",
                              write_error_, ")"));
    gap.set_count(1);
    gap.set_remedy("make room, or name another folder with -o");
    gap.set_blinding(true);
  }

  void NoteProblem(absl::string_view predicate) {
    if (++problem_count_ <= kMaxListedProblems) ListProblem(predicate);
  }

  void ListProblem(absl::string_view predicate) {
    reader_.problems_.push_back(
        absl::StrCat(Printable(reader_.path_), " ", predicate, "."));
  }

  TraceReader& reader_;
  const InputFile& file_;
  uint64_t offset_ = kPreambleBytes;
  std::string window_;
  uint64_t window_offset_ = 0;
  bool has_header_ = false;
  std::string write_error_;
  uint64_t problem_count_ = 0;
};

TraceReader::TraceReader() = default;
TraceReader::~TraceReader() = default;

absl::StatusOr<std::unique_ptr<TraceReader>> TraceReader::Open(
    const std::string& path) {
  NANHOUND_ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  std::string start(std::min<uint64_t>(kPreambleBytes, file.size()), '\0');
  NANHOUND_RETURN_IF_ERROR(file.ReadAt(0, absl::MakeSpan(start)));
  if (const absl::Status status = CheckPreamble(start); !status.ok()) {
    return absl::Status(status.code(),
                        absl::StrCat(Printable(path), " ", status.message()));
  }
  auto reader = absl::WrapUnique(new TraceReader());
  reader->path_ = path;
  reader->blobs_ = std::make_unique<Blobs>();
  std::error_code error;
  const std::string absolute = std::filesystem::absolute(path, error);
  reader->blobs_->absolute_path = error ? path : absolute;
  Loader(*reader, file).Load();
  return reader;
}

absl::StatusOr<uint64_t> TraceReader::BlobBytes(uint64_t blob) const {
  NANHOUND_ASSIGN_OR_RETURN(const Blob* found, blobs_->FindWhole(blob));
  return found->bytes;
}

absl::Status TraceReader::ReadBlob(uint64_t blob, absl::Span<char> out) const {
  NANHOUND_ASSIGN_OR_RETURN(const Blob* found, blobs_->FindWhole(blob));
  if (out.size() != found->bytes) {
    return absl::InvalidArgumentError(absl::StrCat(
        "blob ", blob, " has ", found->bytes, " bytes, not ", out.size()));
  }
  NANHOUND_ASSIGN_OR_RETURN(const InputFile file,
                            InputFile::Open(blobs_->absolute_path));
  for (const ChunkPlace& chunk : found->chunks) {
    std::string prefix(chunk.prefix_bytes, '\0');
    const absl::Span<char> data = out.first(chunk.data_bytes);
    NANHOUND_RETURN_IF_ERROR(
        file.ReadAt(chunk.payload_offset, absl::MakeSpan(prefix)));
    NANHOUND_RETURN_IF_ERROR(
        file.ReadAt(chunk.payload_offset + prefix.size(), data));
    if (PayloadChecksum(prefix, {data.data(), data.size()}) != chunk.checksum) {
      return absl::DataLossError(absl::StrCat(
          "blob ", blob, " is corrupt: its checksum does not match"));
    }
    out.remove_prefix(data.size());
  }
  return absl::OkStatus();
}

}  // namespace nanhound
