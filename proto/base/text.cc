#include "proto/base/text.h"

#include <cstdint>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "proto/utf.h"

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
  while (!bytes.empty()) {
    AppendUtf8(ConsumeUtf8(bytes).value_or(kReplacementCharacter), text);
  }
  return text;
}

std::string Printable(absl::string_view text) {
  std::string printable;
  printable.reserve(text.size());
  while (!text.empty()) {
    const char32_t c = ConsumeUtf8(text).value_or(kReplacementCharacter);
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
      AppendUtf8(c, printable);
    }
  }
  return printable;
}

absl::string_view Name(pb::Phase phase) {
  switch (phase) {
    case pb::FORWARD:
      return "forward";
    case pb::BACKWARD:
      return "backward";
    case pb::OPTIMIZER:
      return "optimizer";
    default:
      return "unknown";
  }
}

absl::string_view Name(pb::Kind kind) {
  switch (kind) {
    case pb::KIND_OVERFLOW:
      return "overflow";
    case pb::KIND_INF:
      return "inf";
    case pb::KIND_NAN:
      return "nan";
    case pb::KIND_BAD_INPUT:
      return "bad_input";
    case pb::KIND_OP_ERROR:
      return "op_error";
    case pb::KIND_PROGRAM_ERROR:
      return "program_error";
    case pb::KIND_FP16_RANGE:
      return "fp16_range";
    default:
      return "unknown";
  }
}

absl::string_view Name(pb::Severity severity) {
  switch (severity) {
    case pb::INCIDENT:
      return "incident";
    case pb::WARNING:
      return "warning";
    case pb::SENT:
      return "sent";
    default:
      return "unknown";
  }
}

bool IsNumeric(pb::Kind kind) {
  return kind == pb::KIND_OVERFLOW || kind == pb::KIND_INF ||
         kind == pb::KIND_NAN || kind == pb::KIND_BAD_INPUT;
}

absl::string_view BaseName(absl::string_view path) {
  const size_t slash = path.rfind('/');
  return slash == absl::string_view::npos ? path : path.substr(slash + 1);
}

std::string Place(const pb::Frame& frame) {
  if (frame.file().empty()) return "";
  return absl::StrCat(Printable(BaseName(frame.file())), ":", frame.line());
}

absl::string_view OpFamily(absl::string_view op) {
  return absl::EndsWith(op, "__") ? op : absl::StripSuffix(op, "_");
}

}  // namespace nanhound
