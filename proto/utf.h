#ifndef NANHOUND_PROTO_UTF_H_
#define NANHOUND_PROTO_UTF_H_

#include <optional>
#include <string>

#include "absl/strings/string_view.h"

namespace nanhound {

inline constexpr char32_t kReplacementCharacter = 0xFFFD;

// Removes one character from `bytes`, which is not empty. If it is not valid
// UTF-8, removes one byte and returns nothing.
std::optional<char32_t> ConsumeUtf8(absl::string_view& bytes);

void AppendUtf8(char32_t character, std::string& text);

bool IsUtf8(absl::string_view bytes);

// Nothing if `bytes` is not valid UTF-16.
std::optional<std::string> Utf16ToUtf8(absl::string_view bytes,
                                       bool big_endian);

}  // namespace nanhound

#endif  // NANHOUND_PROTO_UTF_H_
