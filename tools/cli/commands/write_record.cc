// The hidden `nanhound record`. A traced process whose tracer cannot run has no
// way to write a trace, so it pipes the JSON of one pb::Record to this.
#include <unistd.h>

#include <filesystem>
#include <iostream>
#include <iterator>
#include <string>
#include <system_error>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "google/protobuf/util/json_util.h"
#include "proto/base/status_macros.h"
#include "proto/base/text.h"
#include "tools/cli/commands/commands.h"
#include "tools/cli/process/process.h"
#include "tools/cli/process/traced_program.h"

namespace nanhound {
namespace {

absl::Status Parse(const std::string& json, absl::string_view what,
                   google::protobuf::Message& message) {
  const auto status =
      google::protobuf::util::JsonStringToMessage(json, &message);
  if (status.ok()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("cannot parse ", what, ": ", status.ToString()));
}

int CountIn(const char* variable) {
  int count = 0;
  return absl::SimpleAtoi(Variable(variable), &count) ? count : 0;
}

pb::Header ParentHeader() {
  pb::Header header;
  header.set_pid(getppid());
  header.set_rank(CountIn("RANK"));
  header.set_world_size(CountIn("WORLD_SIZE"));
  std::error_code unknown;
  header.set_program(
      ValidUtf8(std::filesystem::read_symlink(
                    absl::StrCat("/proc/", getppid(), "/exe"), unknown)
                    .string()));
  return header;
}

}  // namespace

absl::StatusOr<int> RecordCommand() {
  pb::Options options;
  NANHOUND_RETURN_IF_ERROR(
      Parse(Variable(kOptionsVariable), kOptionsVariable, options));
  pb::Record record;
  NANHOUND_RETURN_IF_ERROR(Parse(
      ValidUtf8(std::string(std::istreambuf_iterator<char>(std::cin), {})),
      "the record", record));
  if (!record.has_finding() && !record.has_summary()) {
    return absl::InvalidArgumentError(
        "the record must hold a finding or a summary");
  }
  if (record.has_finding() && record.finding().time_ns() == 0) {
    record.mutable_finding()->set_time_ns(absl::GetCurrentTimeNanos());
  }
  if (record.has_summary()) record.mutable_summary()->set_finished(true);
  NANHOUND_RETURN_IF_ERROR(WriteLoneRecord(options, ParentHeader(), record));
  return 0;
}

}  // namespace nanhound
