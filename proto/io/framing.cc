#include "proto/io/framing.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <bit>
#include <cstring>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace nanhound {
namespace {

// Integers, and so FrameHeader, are stored as they lie in memory.
static_assert(std::endian::native == std::endian::little);
static_assert(kPreambleBytes == kTraceMagic.size() + sizeof(kTraceVersion));
constexpr size_t kCheckedBytes = kSyncMarker.size() + sizeof(FrameHeader);
static_assert(kFrameHeaderBytes == kCheckedBytes + sizeof(uint64_t));

template <typename T>
absl::string_view BytesOf(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof(T)};
}

template <typename T>
T Load(absl::string_view bytes, size_t offset) {
  T value;
  std::memcpy(&value, bytes.data() + offset, sizeof(T));
  return value;
}

uint64_t HeaderChecksum(absl::string_view header, uint64_t file_offset) {
  return XXH3_64bits_withSeed(header.data(), kCheckedBytes, file_offset);
}

}  // namespace

std::string Preamble() {
  return absl::StrCat(kTraceMagic, BytesOf(kTraceVersion));
}

absl::Status CheckPreamble(absl::string_view start) {
  if (start.empty())
    return absl::DataLossError(
        "is empty; if the disk was full, make room and run again");
  if (!absl::StartsWith(kTraceMagic, start.substr(0, kTraceMagic.size()))) {
    return absl::InvalidArgumentError("is not a nanhound trace");
  }
  if (start.size() < kPreambleBytes) {
    return absl::DataLossError("is truncated before its first record");
  }
  const auto version = Load<uint32_t>(start, kTraceMagic.size());
  if (version == 0) return absl::DataLossError("has a corrupt format version");
  if (version > kTraceVersion) {
    return absl::UnimplementedError(absl::StrCat(
        "has the newer format version ", version,
        ", and this nanhound reads up to ", kTraceVersion, ": upgrade it"));
  }
  return absl::OkStatus();
}

std::string EncodeFrameHeader(const FrameHeader& header, uint64_t file_offset) {
  std::string bytes = absl::StrCat(kSyncMarker, BytesOf(header));
  const uint64_t checksum = HeaderChecksum(bytes, file_offset);
  absl::StrAppend(&bytes, BytesOf(checksum));
  return bytes;
}

std::optional<FrameHeader> DecodeFrameHeader(absl::string_view bytes,
                                             uint64_t file_offset) {
  if (bytes.size() < kFrameHeaderBytes ||
      !absl::StartsWith(bytes, kSyncMarker) ||
      Load<uint64_t>(bytes, kCheckedBytes) !=
          HeaderChecksum(bytes, file_offset)) {
    return std::nullopt;
  }
  return Load<FrameHeader>(bytes, kSyncMarker.size());
}

uint64_t PayloadChecksum(absl::string_view first, absl::string_view second) {
  XXH3_state_t state = {};
  XXH3_64bits_reset(&state);
  XXH3_64bits_update(&state, first.data(), first.size());
  XXH3_64bits_update(&state, second.data(), second.size());
  return XXH3_64bits_digest(&state);
}

}  // namespace nanhound
