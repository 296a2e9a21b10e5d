#include "proto/utf.h"

#include <bit>
#include <cstdint>

namespace nanhound {
namespace {

// The smallest character that needs this many bytes.
constexpr char32_t kSmallest[] = {0, 0, 0x80, 0x800, 0x10000};
constexpr char32_t kLargest = 0x10FFFF;
constexpr char32_t kHighSurrogates = 0xD800;
constexpr char32_t kLowSurrogates = 0xDC00;

bool IsHighSurrogate(char32_t c) { return (c & ~0x3FFU) == kHighSurrogates; }
bool IsLowSurrogate(char32_t c) { return (c & ~0x3FFU) == kLowSurrogates; }

}  // namespace

std::optional<char32_t> ConsumeUtf8(absl::string_view& bytes) {
  const auto lead = static_cast<uint8_t>(bytes.front());
  bytes.remove_prefix(1);
  if (lead < 0x80) return lead;
  const size_t length = std::countl_one(lead);
  if (length < 2 || length > 4 || bytes.size() < length - 1) {
    return std::nullopt;
  }
  char32_t c = lead & (0x7F >> length);
  for (const char byte : bytes.substr(0, length - 1)) {
    if ((byte & 0xC0) != 0x80) return std::nullopt;
    c = c << 6 | (byte & 0x3F);
  }
  if (c < kSmallest[length] || c > kLargest || IsHighSurrogate(c) ||
      IsLowSurrogate(c)) {
    return std::nullopt;
  }
  bytes.remove_prefix(length - 1);
  return c;
}

void AppendUtf8(char32_t character, std::string& text) {
  int length = 4;
  while (character < kSmallest[length]) --length;
  const uint32_t lead = length == 1 ? 0 : 0xFF00 >> length;
  int shift = 6 * (length - 1);
  text.push_back(static_cast<char>(lead | character >> shift));
  while (shift > 0) {
    shift -= 6;
    text.push_back(static_cast<char>(0x80 | (character >> shift & 0x3F)));
  }
}

bool IsUtf8(absl::string_view bytes) {
  while (!bytes.empty()) {
    if (!ConsumeUtf8(bytes).has_value()) return false;
  }
  return true;
}

std::optional<std::string> Utf16ToUtf8(absl::string_view bytes,
                                       bool big_endian) {
  if (bytes.size() % 2 != 0) return std::nullopt;
  const auto consume_unit = [&]() -> char32_t {
    const auto first = static_cast<uint8_t>(bytes[0]);
    const auto second = static_cast<uint8_t>(bytes[1]);
    bytes.remove_prefix(2);
    return big_endian ? first << 8 | second : second << 8 | first;
  };
  std::string text;
  while (!bytes.empty()) {
    char32_t c = consume_unit();
    if (IsLowSurrogate(c)) return std::nullopt;
    if (IsHighSurrogate(c)) {
      const char32_t low = bytes.empty() ? 0 : consume_unit();
      if (!IsLowSurrogate(low)) return std::nullopt;
      c = 0x10000 + ((c - kHighSurrogates) << 10) + (low - kLowSurrogates);
    }
    AppendUtf8(c, text);
  }
  return text;
}

}  // namespace nanhound
