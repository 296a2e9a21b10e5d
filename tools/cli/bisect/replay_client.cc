#include "tools/cli/bisect/replay_client.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "proto/base/file.h"
#include "proto/base/status_macros.h"
#include "proto/io/fix.h"
#include "tools/cli/process/install.h"
#include "tools/cli/process/process.h"

namespace nanhound {

absl::StatusOr<ReplayReply> AskReplay(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin() + 1, "--message");
  NANHOUND_ASSIGN_OR_RETURN(Launch launch, ReplayLaunch(arguments));
  NANHOUND_ASSIGN_OR_RETURN(const auto scratch, ScratchFolder::Create());
  const std::filesystem::path file = scratch->path() / "answer";
  NANHOUND_ASSIGN_OR_RETURN(const auto out, PrivateFile::Create(file));
  launch.stdout_fd = out.fd();
  NANHOUND_ASSIGN_OR_RETURN(const Exit exit, RunToEnd(launch));
  if (!exit.start_error.empty()) return absl::NotFoundError(exit.start_error);

  NANHOUND_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(file));
  ReplayReply reply = {.interrupt = exit.interrupt};
  if (!reply.answer.ParseFromString(bytes) ||
      reply.answer.body_case() == pb::ReplayAnswer::BODY_NOT_SET) {
    reply.answer.set_error(
        absl::StrCat("nanhound-replay ", Describe(exit), ", with no answer"));
  }
  return reply;
}

absl::StatusOr<ReplayReply> BisectSlice(const std::filesystem::path& folder,
                                        int number, const pb::Fix& from,
                                        const BisectFlags& flags) {
  const std::string from_file =
      folder / absl::StrCat("bisect-", number, "-from.json");
  // A fix that barely cures this step would cost another run of the program.
  std::vector<std::string> arguments = {"bisect", "--margin", "--finding",
                                        absl::StrCat(number)};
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

  return AskReplay(std::move(arguments));
}

}  // namespace nanhound
