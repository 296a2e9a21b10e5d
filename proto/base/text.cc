#include "proto/base/text.h"

#include <cstdint>
#include <iterator>

#include "absl/strings/str_format.h"
#include "utf8.h"

namespace nanhound {
namespace {

bool IsControl(char32_t c) { return c < 0x20 || (c >= 0x7F && c < 0xA0); }

// Bidirectional marks, overrides and isolates, and Unicode's own line ends.
bool RearrangesText(char32_t c) {
  return c == 0x061C || c == 0x200E || c == 0x200F ||
         (c >= 0x2028 && c <= 0x202E) || (c >= 0x2066 && c <= 0x2069);
}

}  // namespace

std::string ValidUtf8(absl::string_view bytes) {
  std::string text;
  text.reserve(bytes.size());
  utf8::replace_invalid(bytes.begin(), bytes.end(), std::back_inserter(text));
  return text;
}

std::string Printable(absl::string_view text) {
  std::string printable;
  printable.reserve(text.size());
  const std::string valid = ValidUtf8(text);
  for (auto next = valid.begin(); next != valid.end();) {
    const char32_t c = utf8::next(next, valid.end());
    if (c == '\n') {
      printable += "\\n";
    } else if (c == '\r') {
      printable += "\\r";
    } else if (c == '\t') {
      printable += "\\t";
    } else if (IsControl(c)) {
      absl::StrAppendFormat(&printable, "\\x%02x", uint32_t{c});
    } else if (RearrangesText(c)) {
      absl::StrAppendFormat(&printable, "\\u%04x", uint32_t{c});
    } else {
      utf8::append(c, std::back_inserter(printable));
    }
  }
  return printable;
}

absl::string_view BaseName(absl::string_view path) {
  const size_t slash = path.rfind('/');
  return slash == absl::string_view::npos ? path : path.substr(slash + 1);
}

}  // namespace nanhound
