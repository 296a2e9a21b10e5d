#ifndef NANHOUND_PROTO_IO_FRAMING_H_
#define NANHOUND_PROTO_IO_FRAMING_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

// The framing of a trace file, as docs/format.md specifies it.
namespace nanhound {

inline constexpr uint32_t kTraceVersion = 1;
inline constexpr absl::string_view kTraceMagic = "\x89NANHOUND\r\n\x1a";
inline constexpr size_t kPreambleBytes = 16;

inline constexpr absl::string_view kSyncMarker = "\xf5NHFRAM\xfa";
inline constexpr size_t kFrameHeaderBytes = 56;
inline constexpr size_t kChunkBytes = 16 << 20;
// The most that a chunk's payload holds before its data.
inline constexpr size_t kMaxChunkPrefixBytes = 256;

struct FrameHeader {
  uint32_t payload_bytes = 0;
  // These four are 0 unless the payload is a Chunk, which ends with its data.
  uint32_t data_bytes = 0;
  uint64_t blob = 0;
  uint64_t blob_offset = 0;
  uint64_t blob_bytes = 0;
  uint64_t payload_checksum = 0;
};

// The magic and the version that start a file.
std::string Preamble();

// Says why a file that starts with `start` cannot be read, as the rest of a
// sentence about it. `start` is shorter than a preamble only if the file is.
absl::Status CheckPreamble(absl::string_view start);

// A header is valid only at its own `file_offset`, so that a trace stored
// inside a tensor is never taken for frames.
std::string EncodeFrameHeader(const FrameHeader& header, uint64_t file_offset);

// Nothing unless `bytes` starts with a header that is valid at `file_offset`.
std::optional<FrameHeader> DecodeFrameHeader(absl::string_view bytes,
                                             uint64_t file_offset);

// Of a payload that is `first` followed by `second`.
uint64_t PayloadChecksum(absl::string_view first,
                         absl::string_view second = {});

}  // namespace nanhound

#endif  // NANHOUND_PROTO_IO_FRAMING_H_
