#include "proto/names.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "proto/base/text.h"

namespace nanhound {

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
    case pb::KIND_TRANSIENT:
      return "transient";
    case pb::KIND_UNLOCATED:
      return "unlocated";
    case pb::KIND_SAVED_STEP:
      return "saved_step";
    case pb::KIND_INSTABILITY:
      return "instability";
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

std::string Name(pb::Series::Measure measure) {
  return absl::AsciiStrToLower(pb::Series::Measure_Name(measure));
}

bool IsNumeric(pb::Kind kind) {
  return kind == pb::KIND_OVERFLOW || kind == pb::KIND_INF ||
         kind == pb::KIND_NAN || kind == pb::KIND_BAD_INPUT ||
         kind == pb::KIND_TRANSIENT || kind == pb::KIND_UNLOCATED;
}

bool HasOrigin(pb::Kind kind) {
  return kind != pb::KIND_TRANSIENT && kind != pb::KIND_UNLOCATED;
}

bool HoldsStep(pb::Kind kind) {
  return kind == pb::KIND_SAVED_STEP || kind == pb::KIND_INSTABILITY;
}

bool IsOfModule(pb::Series::Measure measure) {
  return measure >= pb::Series::ACTIVATION;
}

std::string Place(const pb::Frame& frame) {
  if (frame.file().empty()) return "";
  if (frame.cell() > 0)
    return absl::StrCat("In[", frame.cell(), "]:", frame.line());
  return absl::StrCat(Printable(BaseName(frame.file())), ":", frame.line());
}

absl::string_view OpFamily(absl::string_view op) {
  return absl::EndsWith(op, "__") ? op : absl::StripSuffix(op, "_");
}

std::string StemOf(absl::string_view op) {
  absl::string_view stem = OpFamily(op);
  if (absl::ConsumePrefix(&stem, "aten::")) {
    absl::ConsumePrefix(&stem, "_foreach_");
  }
  return std::string{stem};
}

}  // namespace nanhound
