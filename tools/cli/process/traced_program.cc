#include "tools/cli/process/traced_program.h"

#include <fcntl.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "google/protobuf/util/json_util.h"
#include "proto/base/file.h"
#include "proto/base/status_macros.h"
#include "proto/base/text.h"
#include "proto/io/trace_folder.h"
#include "proto/io/trace_writer.h"
#include "proto/print/phrases.h"
#include "tools/cli/process/install.h"
#include "tools/cli/process/untraced_processes.h"

namespace nanhound {
namespace {

namespace fs = std::filesystem;

fs::path FindProgram(const std::string& name) {
  if (absl::StrContains(name, '/')) return name;
  const std::vector<std::string> folders =
      absl::StrSplit(Variable("PATH"), ':');
  for (const std::string& folder : folders) {
    fs::path candidate = fs::path(folder) / name;
    if (access(candidate.c_str(), X_OK) == 0) return candidate;
  }
  return name;
}

std::string FirstBytes(const fs::path& file) {
  std::string start(512, '\0');
  std::ifstream(file, std::ios::binary).read(start.data(), start.size());
  return start;
}

// The system's own error would not name the cause, and execvp() would even hand
// an executable script with no #! line to the shell.
std::optional<Exit> RefuseBareScript(const std::string& name) {
  if (!absl::EndsWithIgnoreCase(name, ".py")) return std::nullopt;
  const fs::path program = FindProgram(name);
  const bool found =
      program.has_parent_path() && access(program.c_str(), F_OK) == 0;
  if (found && access(program.c_str(), X_OK) == 0 &&
      absl::StartsWith(FirstBytes(program), "#!")) {
    return std::nullopt;
  }
  const bool exists = found || access(name.c_str(), F_OK) == 0;
  std::string advice =
      absl::StrCat("a Python script needs its interpreter, as in: -- python ",
                   ShellWord(name));
  if (!exists) {
    advice = absl::StrContains(name, ' ')
                 ? "there is no such file; give the interpreter and the script "
                   "as separate words"
                 : "there is no such file, and " + advice;
  }
  return Exit{.status = found ? 126 : 127,
              .start_error = absl::StrCat("cannot run ", name, ": ", advice)};
}

bool IsPython(const std::string& name) {
  const fs::path program = FindProgram(name);
  const std::string start = FirstBytes(program);
  if (absl::StartsWith(program.filename().string(), "python")) return true;
  if (!absl::StartsWith(start, "#!")) return false;
  // Where the interpreter's path is long or has spaces, pip starts a script
  // with a shell line that is also a Python string.
  return absl::StrContains(start.substr(0, start.find('\n')), "python") ||
         absl::StartsWith(start, "#!/bin/sh\n'''exec'");
}

// A name for the package folder that holds none of `separators`, which the
// lists in LD_PRELOAD and PYTHONPATH have no way to escape.
fs::path PackageFolderWithout(const char* separators) {
  fs::path folder = PackageFolder();
  if (folder.string().find_first_of(separators) == std::string::npos) {
    return folder;
  }
  static const int fd = open(folder.c_str(), O_PATH | O_CLOEXEC);
  return absl::StrCat("/proc/", getpid(), "/fd/", fd);
}

absl::Status AddTracer(const pb::Options& options, Launch& launch) {
  google::protobuf::util::JsonPrintOptions format;
  format.preserve_proto_field_names = true;
  if (!google::protobuf::util::MessageToJsonString(
           options, &launch.variables[kOptionsVariable], format)
           .ok()) {
    return absl::InternalError("cannot encode the options");
  }
  launch.variables["PYTHONPATH"] =
      Prepended(PackageFolderWithout(":") / "_site", "PYTHONPATH");
  if (!IsPython(launch.command.front())) {
    launch.variables["LD_PRELOAD"] =
        Prepended(PackageFolderWithout(": ") / "lib" / "libnanhound_preload.so",
                  "LD_PRELOAD");
  }
  return absl::OkStatus();
}

pb::Record WholeProcessGap(const std::string& what, const std::string& remedy,
                           bool blinding) {
  pb::Record record;
  record.mutable_summary()->set_finished(true);
  pb::Coverage::Gap& gap =
      *record.mutable_summary()->mutable_coverage()->add_unchecked();
  gap.set_what(what);
  gap.set_count(1);
  gap.set_remedy(remedy);
  gap.set_blinding(blinding);
  return record;
}

// What only this process knows goes into traces too, so that `show` agrees with
// `run`, and so that the folder never stands for an earlier run.
absl::StatusOr<Run> CollectTraces(const pb::Options& options,
                                  const std::string& program, const Exit& exit,
                                  const UntracedProcesses& untraced) {
  // The program may have removed the folder.
  std::error_code reported_below;
  fs::create_directories(options.output_dir(), reported_below);
  NANHOUND_ASSIGN_OR_RETURN(
      Run run, OpenRunById(options.output_dir(), options.run_id()));
  const std::vector<UntracedProcess> missing = untraced.MissingFrom(run);
  absl::Status written;
  if (!missing.empty()) {
    for (const UntracedProcess& process : missing) {
      written.Update(WriteLoneRecord(
          options, process.header,
          WholeProcessGap("every op of a process that used PyTorch untraced",
                          process.remedy, /*blinding=*/true)));
    }
  } else if (run.traces.empty()) {
    pb::Header header;
    header.set_pid(exit.pid);
    header.set_program(ValidUtf8(program));
    pb::Record record = WholeProcessGap(
        "the whole program: no PyTorch op was seen",
        "if it uses PyTorch, try nanhound doctor", /*blinding=*/false);
    record.mutable_summary()->set_finished(exit.signal == 0);
    written = WriteLoneRecord(options, header, record);
  } else {
    return run;
  }
  NANHOUND_ASSIGN_OR_RETURN(
      run, OpenRunById(options.output_dir(), options.run_id()));
  if (!written.ok() && run.problems.empty())
    run.problems.emplace_back(written.message());
  return run;
}

}  // namespace

absl::StatusOr<std::string> OptionPath(const std::string& path) {
  if (path.empty()) return absl::InvalidArgumentError("a path is empty");
  std::string absolute = fs::absolute(path);
  if (ValidUtf8(absolute) != absolute) {
    return absl::InvalidArgumentError(
        absl::StrCat("the path ", absolute, " is not valid UTF-8"));
  }
  return absolute;
}

absl::StatusOr<TracedRun> RunTraced(pb::Options options, Launch launch) {
  if (launch.command.empty()) {
    return absl::InvalidArgumentError(
        "give the program after --, as in: -- python train.py");
  }
  if (std::optional<Exit> refusal = RefuseBareScript(launch.command.front())) {
    return TracedRun{.exit = *std::move(refusal)};
  }
  NANHOUND_RETURN_IF_ERROR(PrepareFolder(options.output_dir()));
  options.set_run_id(NewRunId(options.output_dir()));
  options.set_runner_pid(getpid());
  NANHOUND_RETURN_IF_ERROR(AddTracer(options, launch));

  UntracedProcesses untraced(PackageFolder() / "_site");
  launch.poll = [&] { untraced.Poll(); };

  TracedRun traced;
  NANHOUND_ASSIGN_OR_RETURN(traced.exit, RunToEnd(launch));
  if (!traced.exit.start_error.empty()) return traced;
  absl::StatusOr<Run> run =
      CollectTraces(options, launch.command.front(), traced.exit, untraced);
  if (run.ok()) {
    traced.run = *std::move(run);
  } else {
    traced.run.problems.emplace_back(run.status().message());
  }
  return traced;
}

absl::Status WriteLoneRecord(const pb::Options& options, pb::Header header,
                             const pb::Record& record) {
  utsname system = {};
  uname(&system);
  header.set_run_id(options.run_id());
  header.set_host(ValidUtf8(system.nodename));
  header.set_start_time_ns(absl::GetCurrentTimeNanos());
  (*header.mutable_environment()->mutable_versions())["nanhound"] =
      NANHOUND_VERSION;
  pb::Record first;
  *first.mutable_header() = std::move(header);
  pb::Record last;
  *last.mutable_summary() = record.summary();
  if (!record.has_summary()) last.mutable_summary()->set_finished(true);

  NANHOUND_ASSIGN_OR_RETURN(
      const auto writer, TraceWriter::Create(NewTracePath(options.output_dir(),
                                                          options.run_id())));
  NANHOUND_RETURN_IF_ERROR(writer->Write(first));
  if (record.has_finding()) NANHOUND_RETURN_IF_ERROR(writer->Write(record));
  return writer->Write(last);
}

}  // namespace nanhound
