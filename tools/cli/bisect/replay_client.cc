#include "tools/cli/bisect/replay_client.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"
#include "proto/base/private_file.h"
#include "proto/base/status_macros.h"
#include "proto/io/fix.h"
#include "proto/print/json.h"
#include "tools/cli/process/install.h"
#include "tools/cli/process/process.h"

namespace nanhound {
namespace {

pb::Frame ToFrame(const Json& json) {
  pb::Frame frame;
  frame.set_file(TextAt(json, "file"));
  if (const Json& line = At(json, "line"); line.is_number_integer()) {
    frame.set_line(line.get<int>());
  }
  return frame;
}

pb::Site ToSite(const Json& json) {
  pb::Site site;
  site.set_op(TextAt(json, "op"));
  site.set_module(TextAt(json, "module"));
  if (pb::Phase phase = pb::FORWARD;
      pb::Phase_Parse(absl::AsciiStrToUpper(TextAt(json, "phase")), &phase)) {
    site.set_phase(phase);
  }
  *site.mutable_frame() = ToFrame(At(json, "frame"));
  *site.mutable_source() = ToFrame(At(json, "source"));
  return site;
}

SliceBisection FromAnswer(const Json& answer) {
  SliceBisection result;
  result.reason = TextAt(answer, answer.contains("error") ? "error" : "reason");
  if (const Json& cures = At(answer, "fp32_cures"); cures.is_boolean()) {
    result.fp32_cures = cures.get<bool>();
  }
  for (const Json& site : ListAt(answer, "fp32_sites")) {
    *result.fix.add_fp32_sites() = ToSite(site);
  }
  for (const Json& sentence : ListAt(answer, "advice")) {
    if (sentence.is_string()) result.advice.push_back(sentence);
  }
  return result;
}

}  // namespace

absl::StatusOr<SliceBisection> BisectSlice(const std::filesystem::path& folder,
                                           int number, const pb::Fix& from,
                                           const BisectFlags& flags) {
  const std::string stem = folder / absl::StrCat("bisect-", number);
  const std::string from_file = stem + "-from.json";
  const std::string fix_file = stem + "-fix.json";
  const std::string answer_file = stem + "-answer.json";
  // A fix that barely cures this step would cost another run of the program.
  std::vector<std::string> arguments = {
      "bisect", "--json", "--margin", "--finding", absl::StrCat(number),
      "-o",     fix_file};
  if (!from.fp32_sites().empty()) {
    NANHOUND_RETURN_IF_ERROR(WriteFix(from, from_file));
    arguments.insert(arguments.end(), {"--from", from_file});
  }
  if (!flags.device.empty()) {
    arguments.insert(arguments.end(), {"--device", flags.device});
  }
  for (const std::string& library : flags.libraries) {
    arguments.insert(arguments.end(), {"--load", library});
  }
  arguments.push_back(folder);

  NANHOUND_ASSIGN_OR_RETURN(Launch launch, ReplayLaunch(arguments));
  NANHOUND_ASSIGN_OR_RETURN(const auto out, PrivateFile::Create(answer_file));
  launch.stdout_fd = out.fd();
  NANHOUND_ASSIGN_OR_RETURN(const Exit exit, RunToEnd(launch));
  if (!exit.start_error.empty()) return absl::NotFoundError(exit.start_error);

  const absl::StatusOr<Json> answer = ReadJson(answer_file);
  SliceBisection result;
  if (answer.ok()) {
    result = FromAnswer(*answer);
  } else {
    result.reason = "nanhound-replay " + Describe(exit);
  }
  result.interrupt = exit.interrupt;
  if (exit.status == 0) {
    // The file has each site in full, source text included.
    NANHOUND_ASSIGN_OR_RETURN(result.fix, ReadFix(fix_file));
  }
  return result;
}

}  // namespace nanhound
