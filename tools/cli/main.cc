#include <algorithm>
#include <exception>
#include <iostream>
#include <limits>
#include <string>
#include <vector>

#include "CLI/App.hpp"
#include "CLI/Config.hpp"
#include "CLI/Formatter.hpp"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/numbers.h"
#include "proto/base/text.h"
#include "proto/print/json.h"
#include "tools/cli/commands/commands.h"

namespace nanhound {
namespace {

using Words = std::vector<std::string>;

constexpr char kPathHelp[] = "A run's folder, or trace files [nanhound-out]";
constexpr char kJsonHelp[] = "Print one JSON object";
constexpr char kFindingHelp[] = "Which finding, counted from 0";
constexpr char kMaxStepsHelp[] = "End the program after this many steps";

CLI::Validator AtLeast(int least) {
  return CLI::Range(least, std::numeric_limits<int>::max()).description("");
}

// Turns "4096", "512M", "1.5GB" or "2GiB" into bytes; units are powers of 1024.
// AsSizeValue takes no fractions, so it is asked only for the unit.
std::string ToBytes(const std::string& size) {
  const std::string number =
      size.substr(0, size.find_first_not_of("0123456789."));
  std::string unit = "1" + size.substr(number.size());
  double count = 0;
  if (!absl::SimpleAtod(number, &count) ||
      !CLI::AsSizeValue(/*kb_is_1000=*/false)(unit).empty() ||
      count * std::stod(unit) >= 0x1p63) {
    throw CLI::ValidationError("'" + size +
                               "' is not a size such as 512M or 2GiB");
  }
  return std::to_string(static_cast<uint64_t>(count * std::stod(unit)));
}

void AddRunOptions(CLI::App* run, RunFlags& flags) {
  run->add_option("-o,--output", flags.folder,
                  "The folder for traces [nanhound-out]");
  run->add_flag("--keep-going", flags.keep_going,
                "Do not stop the program at an incident");
  run->add_option("--stop-at", flags.stop_at,
                  "Stop at damage, or at the first non-finite value [damage]")
      ->check(CLI::IsMember({"damage", "first"}));
  run->add_option("--fix", flags.fix, "Run the sites of this fix file in fp32");
  run->add_option("--scan", flags.scan,
                  "Scan every output, or skip those proven clean [fast]")
      ->check(CLI::IsMember({"every", "fast"}));
  run->add_flag("--fp16-range", flags.fp16_range,
                "Warn of fp32 and bf16 values beyond 65504");
  run->add_flag("--no-tensors", flags.no_tensors,
                "Save statistics but no tensor values");
  run->add_flag("--eager", flags.eager, "Run torch.compile code uncompiled");
  run->add_option("--window", flags.window,
                  "Memory for held inputs, as in 2GiB [a tenth of the device]")
      ->transform(ToBytes);
  run->add_option("--slice", flags.slice,
                  "Most tensor bytes to save for a finding [512MiB]")
      ->transform(ToBytes);
  run->add_flag("--whole-step", flags.whole_step,
                "Save the step from its weights and batch on; --slice is 8GiB");
  run->add_option("--history-every", flags.history_every,
                  "Sample magnitudes every N steps; 0 is never")
      ->check(AtLeast(0));
  run->add_option("--max-steps", flags.max_steps, kMaxStepsHelp)
      ->check(AtLeast(1));
  run->add_option("--verdict-delay", flags.verdict_delay)
      ->check(AtLeast(0))
      ->group("");
}

CLI::App* AddWatch(CLI::App& app, RunFlags& flags) {
  CLI::App* watch = app.add_subcommand(
      "watch", "Check each step, cheaply: watch [OPTIONS] -- COMMAND...");
  CLI::Option* on_incident =
      watch
          ->add_option(
              "--on-incident", flags.on_incident,
              "Leave the program alone, stop it, or skip the step [continue]")
          ->check(CLI::IsMember({"continue", "stop", "skip"}));
  AddRunOptions(watch, flags);
  on_incident->excludes("--keep-going");
  return watch;
}

CLI::App* AddRun(CLI::App& app, RunFlags& flags) {
  CLI::App* run =
      app.add_subcommand("run", "Trace every op: run [OPTIONS] -- COMMAND...");
  AddRunOptions(run, flags);
  return run;
}

CLI::App* AddShow(CLI::App& app, ShowFlags& flags) {
  CLI::App* show = app.add_subcommand("show", "Print a run's findings");
  show->add_flag("--json", flags.json, kJsonHelp);
  show->add_option("--finding", flags.finding, kFindingHelp)->check(AtLeast(0));
  show->add_flag("--env", flags.environment, "Add versions and settings");
  show->add_flag("--stack", flags.stack, "Add the whole stack");
  show->add_flag("--tensors", flags.tensors, "List the saved tensors");
  show->add_option("--tensor", flags.tensor, "Print one saved tensor's values");
  show->add_option("PATH", flags.paths, kPathHelp);
  return show;
}

// nanhound-replay reads these flags again; they are here for --help, and so
// that a mistake is refused before LibTorch loads.
CLI::App* AddReplay(CLI::App& app) {
  CLI::App* replay =
      app.add_subcommand("replay", "Rerun a finding's slice in fp32");
  replay->add_flag("--json")->description(kJsonHelp);
  replay->add_option("--finding")->description(kFindingHelp)->check(AtLeast(0));
  replay->add_option("--dtype")
      ->description("Also run in fp8_e4m3fn, fp8_e5m2, fp16, bf16 or fp64")
      ->take_all();
  replay->add_option("--device")->description("Where to run, as in cpu");
  replay->add_option("--load")
      ->description("A library that defines ops")
      ->take_all();
  replay->add_option("PATH")
      ->description(kPathHelp)
      ->expected(0, -1)
      ->allow_extra_args();
  return replay;
}

CLI::App* AddBisect(CLI::App& app, BisectFlags& flags) {
  CLI::App* bisect = app.add_subcommand(
      "bisect", "Find the smallest fp32 fix: bisect PATH, or -- COMMAND...");
  bisect->add_flag("--json", flags.json, kJsonHelp);
  bisect->add_option("--finding")->description(kFindingHelp)->check(AtLeast(0));
  bisect->add_option("-o,--output", flags.output,
                     "The fix file to write [nanhound-fix.json]");
  bisect->add_option("--from", flags.from, "A fix file to build on");
  bisect->add_option("--device", flags.device, "Where to replay, as in cpu");
  bisect->add_option("--load", flags.libraries, "A library that defines ops")
      ->allow_extra_args(false);
  bisect
      ->add_option(
          "--max-steps", flags.max_steps,
          "End each trial after this many steps [soon after the failing one]")
      ->check(AtLeast(1));
  bisect
      ->add_option("--max-runs", flags.max_runs,
                   "Most trials in the search, besides those of the proof [8]")
      ->check(AtLeast(1));
  bisect->add_flag("--allow-writes", flags.allow_writes,
                   "Let trials overwrite and delete files");
  bisect->add_option("PATH")
      ->description(kPathHelp)
      ->expected(0, -1)
      ->allow_extra_args();
  return bisect;
}

CLI::App* AddCompare(CLI::App& app, CompareFlags& flags) {
  CLI::App* compare = app.add_subcommand(
      "compare", "Compare a step with fp32: compare -- COMMAND..., or PATH");
  compare->add_flag("--json", flags.json, kJsonHelp);
  compare->add_option("--step", flags.step, "Which step, counted from 0 [3]")
      ->check(AtLeast(0));
  compare->add_option("-o,--output", flags.folder,
                      "The folder to save the step in [nanhound-out]");
  compare->add_option("--finding")
      ->description(kFindingHelp)
      ->check(AtLeast(0));
  compare->add_option("--device")->description("Where to run, as in cpu");
  compare->add_option("--load")
      ->description("A library that defines ops")
      ->take_all();
  compare->add_option("PATH")
      ->description(kPathHelp)
      ->expected(0, -1)
      ->allow_extra_args();
  return compare;
}

CLI::App* AddExport(CLI::App& app, ExportFlags& flags) {
  CLI::App* command = app.add_subcommand(
      "export", "Write an op's tensors, and a script that reproduces it");
  command->add_option("--finding", flags.finding, kFindingHelp)
      ->check(AtLeast(0));
  command->add_option("-o,--output", flags.folder,
                      "The folder to write [nanhound-repro]");
  command->add_flag("--tensors-only", flags.tensors_only, "Write no script");
  command
      ->add_option("--tensorboard", flags.tensorboard,
                   "Write only the run's history, into this log folder")
      ->excludes("--finding", "--output", "--tensors-only");
  command->add_option("PATH", flags.paths, kPathHelp);
  return command;
}

CLI::App* AddReport(CLI::App& app, ReportFlags& flags) {
  CLI::App* report =
      app.add_subcommand("report", "Write a run as an HTML page");
  report->add_option("-o,--output", flags.output,
                     "The page to write [nanhound-report.html]");
  report->add_option("PATH", flags.paths, kPathHelp);
  return report;
}

absl::StatusOr<int> HandOver(const CLI::App& parsed, Words arguments) {
  if (parsed.count("PATH") == 0) arguments.emplace_back(kDefaultFolder);
  return ReplayCommand(arguments);
}

absl::StatusOr<int> Bisect(const CLI::App& parsed, const BisectFlags& flags,
                           const Words& arguments, bool has_command) {
  if (has_command) {
    if (parsed.count("PATH") + parsed.count("--finding") > 0) {
      return absl::InvalidArgumentError(
          "bisect -- COMMAND takes no PATH and no --finding");
    }
    return BisectProgramCommand(flags);
  }
  for (const std::string flag :
       {"--max-steps", "--max-runs", "--allow-writes"}) {
    if (parsed.count(flag) > 0) {
      return absl::InvalidArgumentError(flag + " needs bisect -- COMMAND");
    }
  }
  return HandOver(parsed, arguments);
}

absl::StatusOr<int> Compare(const CLI::App& parsed, CompareFlags flags,
                            const Words& arguments, bool has_command) {
  if (!has_command) {
    if (parsed.count("--step") + parsed.count("--output") == 0)
      return HandOver(parsed, arguments);
    return absl::InvalidArgumentError("--step and -o need compare -- COMMAND");
  }
  if (parsed.count("PATH") + parsed.count("--finding") > 0) {
    return absl::InvalidArgumentError(
        "compare -- COMMAND takes no PATH and no --finding");
  }
  for (const std::string flag : {"--device", "--load"}) {
    for (const std::string& value : parsed.get_option(flag)->results()) {
      flags.replay_arguments.insert(flags.replay_arguments.end(),
                                    {flag, value});
    }
  }
  return CompareProgramCommand(flags);
}

absl::StatusOr<int> Dispatch(Words arguments) {
  RunFlags run_flags;
  ShowFlags show_flags;
  BisectFlags bisect_flags;
  CompareFlags compare_flags;
  ExportFlags export_flags;
  ReportFlags report_flags;

  // The program's own arguments bypass the parser, which would rewrite some.
  const std::string verb = arguments.empty() ? "" : arguments.front();
  const auto dashes = std::find(arguments.begin(), arguments.end(), "--");
  run_flags.watch = verb == "watch";
  const bool needs_command = run_flags.watch || verb == "run";
  const bool has_command =
      dashes != arguments.end() &&
      (needs_command || verb == "bisect" || verb == "compare");
  if (has_command) {
    run_flags.command.assign(dashes + 1, arguments.end());
    bisect_flags.command = compare_flags.command = run_flags.command;
    arguments.erase(dashes, arguments.end());
  }

  CLI::App app("Finds the op where a PyTorch run went NaN.", "nanhound");
  app.set_version_flag("--version", "nanhound " NANHOUND_VERSION);
  app.require_subcommand(0, 1);
  const CLI::App* watch = AddWatch(app, run_flags);
  const CLI::App* run = AddRun(app, run_flags);
  const CLI::App* show = AddShow(app, show_flags);
  const CLI::App* replay = AddReplay(app);
  const CLI::App* bisect = AddBisect(app, bisect_flags);
  const CLI::App* compare = AddCompare(app, compare_flags);
  const CLI::App* export_op = AddExport(app, export_flags);
  const CLI::App* report = AddReport(app, report_flags);
  const CLI::App* doctor = app.add_subcommand("doctor", "Check the install");
  const CLI::App* record = app.add_subcommand("record")->group("");
  try {
    app.parse(Words(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::Success& help_or_version) {
    return app.exit(help_or_version);
  } catch (const CLI::ParseError& error) {
    return absl::InvalidArgumentError(std::string(error.what()) +
                                      (needs_command && !has_command
                                           ? "; put -- before the command"
                                           : "; see --help"));
  }

  if (*run || *watch) return RunCommand(run_flags);
  if (*show) return ShowCommand(show_flags);
  if (*replay) return HandOver(*replay, arguments);
  if (*bisect) return Bisect(*bisect, bisect_flags, arguments, has_command);
  if (*compare) return Compare(*compare, compare_flags, arguments, has_command);
  if (*export_op) return ExportCommand(export_flags);
  if (*report) return ReportCommand(report_flags);
  if (*doctor) return DoctorCommand();
  if (*record) return RecordCommand();
  std::cerr << app.help();
  return 2;
}

int Main(const Words& arguments) {
  absl::StatusOr<int> status;
  try {
    status = Dispatch(arguments);
  } catch (const std::exception& error) {
    status = absl::InternalError(error.what());
  }
  if (status.ok() && !std::cout.flush()) {
    status = absl::DataLossError("could not write to stdout");
  }
  if (status.ok()) return *status;

  const std::string message(status.status().message());
  std::cerr << "nanhound: " << Printable(message) << "\n";
  const auto dashes = std::find(arguments.begin(), arguments.end(), "--");
  if (std::find(arguments.begin(), dashes, "--json") != dashes) {
    std::cout << ErrorJson(message);
  }
  return 2;
}

}  // namespace
}  // namespace nanhound

int main(int argc, char** argv) {
  if (argc == 0) return 2;
  return nanhound::Main({argv + 1, argv + argc});
}
