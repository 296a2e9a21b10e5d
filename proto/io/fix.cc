#include "proto/io/fix.h"

#include <cstdint>
#include <optional>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "google/protobuf/util/json_util.h"
#include "proto/base/file.h"
#include "proto/base/status_macros.h"
#include "proto/base/text.h"
#include "proto/io/record_codec.h"
#include "proto/names.h"
#include "utf8.h"

namespace nanhound {
namespace {

constexpr size_t kMaxFixBytes = 16 << 20;

std::optional<std::string> Utf16ToUtf8(absl::string_view bytes,
                                       bool big_endian) {
  if (bytes.size() % 2 != 0) return std::nullopt;
  std::u16string units;
  for (size_t i = 0; i < bytes.size(); i += 2) {
    const auto first = static_cast<uint8_t>(bytes[i]);
    const auto second = static_cast<uint8_t>(bytes[i + 1]);
    units.push_back(big_endian ? first << 8 | second : second << 8 | first);
  }
  try {
    return utf8::utf16to8(units);
  } catch (const utf8::exception&) {
    return std::nullopt;
  }
}

// JSON starts with an ASCII character, so with no byte order mark the place of
// a zero byte tells UTF-16 and its order.
std::optional<std::string> DecodeText(absl::string_view bytes) {
  if (absl::ConsumePrefix(&bytes, "\xff\xfe") ||
      (bytes.size() >= 2 && bytes[1] == '\0')) {
    return Utf16ToUtf8(bytes, /*big_endian=*/false);
  }
  if (absl::ConsumePrefix(&bytes, "\xfe\xff") ||
      (bytes.size() >= 2 && bytes[0] == '\0')) {
    return Utf16ToUtf8(bytes, /*big_endian=*/true);
  }
  absl::ConsumePrefix(&bytes, "\xef\xbb\xbf");
  if (!utf8::is_valid(bytes.begin(), bytes.end())) return std::nullopt;
  return std::make_optional<std::string>(bytes);
}

absl::Status NotAFix(const std::string& path, absl::string_view reason) {
  return absl::InvalidArgumentError(
      Printable(absl::StrCat(path, " is not a fix file: ", reason)));
}

absl::StatusOr<pb::Fix> ParseFix(const std::string& path,
                                 const std::string& json, bool ignore_unknown) {
  pb::Fix fix;
  google::protobuf::util::JsonParseOptions options;
  options.ignore_unknown_fields = ignore_unknown;
  const auto parsed =
      google::protobuf::util::JsonStringToMessage(json, &fix, options);
  if (parsed.ok()) return fix;
  // Further lines only quote the input.
  const std::string reason(parsed.message());
  return NotAFix(path, reason.substr(0, reason.find('\n')));
}

}  // namespace

std::string FixKey(const pb::Site& site) {
  const absl::string_view op =
      OpFamily(site.forward_op().empty() ? site.op() : site.forward_op());
  return absl::StrCat(op, "|", site.module(), "|",
                      BaseName(site.frame().file()), ":", site.frame().line());
}

pb::Site FixSite(const pb::Site& site) {
  pb::Site forward = site;
  if (site.forward_op().empty()) return forward;
  forward.set_op(site.forward_op());
  forward.set_phase(pb::FORWARD);
  forward.clear_forward_op();
  forward.clear_node();
  return forward;
}

absl::StatusOr<pb::Fix> ReadFix(const std::string& path) {
  NANHOUND_ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  if (file.size() == 0) return NotAFix(path, "it is empty");
  if (file.size() > kMaxFixBytes) {
    return NotAFix(
        path, absl::StrCat("it is over the limit of ", kMaxFixBytes, " bytes"));
  }
  std::string bytes(file.size(), '\0');
  NANHOUND_RETURN_IF_ERROR(file.ReadAt(0, absl::MakeSpan(bytes)));
  const std::optional<std::string> json = DecodeText(bytes);
  if (!json.has_value()) return NotAFix(path, "it is not UTF-8 or UTF-16");

  NANHOUND_ASSIGN_OR_RETURN(const pb::Fix fix,
                            ParseFix(path, *json, /*ignore_unknown=*/true));
  if (fix.version() > kFixVersion) {
    return absl::UnimplementedError(absl::StrCat(
        Printable(path), " has the newer fix version ", fix.version(),
        ", and this nanhound reads up to ", kFixVersion, ": upgrade it"));
  }
  // A misspelt field would silently leave a site out of the fix.
  NANHOUND_RETURN_IF_ERROR(
      ParseFix(path, *json, /*ignore_unknown=*/false).status());
  if (fix.version() == 0) return NotAFix(path, "it has no \"version\"");
  return fix;
}

absl::Status WriteFix(const pb::Fix& fix, const std::string& path) {
  pb::Fix stored = fix;
  if (stored.version() == 0) stored.set_version(kFixVersion);
  RepairText(stored);
  google::protobuf::util::JsonPrintOptions options;
  options.add_whitespace = true;
  options.preserve_proto_field_names = true;
  std::string json;
  const auto printed =
      google::protobuf::util::MessageToJsonString(stored, &json, options);
  if (!printed.ok()) return absl::InternalError(printed.ToString());
  return ReplaceFile(path, json);
}

absl::Status CheckFixWasUsed(const std::string& path,
                             const pb::Summary& summary) {
  // A run that saw no op says so itself, and proves nothing about the fix.
  if (summary.promoted_ops() > 0 || summary.coverage().ops() == 0) {
    return absl::OkStatus();
  }
  NANHOUND_ASSIGN_OR_RETURN(const pb::Fix fix, ReadFix(path));
  if (fix.everything()) return absl::OkStatus();
  std::string detail = "it lists none";
  if (!fix.fp32_sites().empty()) {
    const pb::Site& site = fix.fp32_sites(0);
    detail = absl::StrCat(
        "no ", site.op(), " ran in low precision",
        site.module().empty() ? "" : " in ", site.module(), " at ",
        Place(site.frame()),
        ". If lines have moved or modules were renamed, bisect again");
  }
  return absl::FailedPreconditionError(Printable(absl::StrCat(
      "the fix ", path, " matches no site of the program: ", detail, ".")));
}

}  // namespace nanhound
