#include <algorithm>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "CLI/App.hpp"
#include "CLI/Config.hpp"
#include "CLI/Formatter.hpp"
#include "replay/commands.h"
#include "replay/crash_report.h"
#include "replay/precision_plan.h"

namespace nanhound::replay {
namespace {

CLI::App* AddCommand(CLI::App& app, const std::string& name,
                     const std::string& description, Flags& flags) {
  CLI::App* command = app.add_subcommand(name, description);
  command->add_flag("--json")->description("Print one JSON object");
  command->add_flag("--message")
      ->description("Write a serialized ReplayAnswer");
  command
      ->add_option("--finding", flags.finding, "Which finding, counted from 0")
      ->check(CLI::Range(0, std::numeric_limits<int>::max()));
  command->add_option("--device", flags.device, "cpu, cuda or cuda:N");
  command->add_option("--load", flags.libraries, "A library that defines ops")
      ->allow_extra_args(false);
  command->add_option(
      "PATH", flags.paths,
      "A run's folder or a trace file; nanhound-out by default");
  return command;
}

Outcome ParseAndRun(int argc, char** argv, Format format) {
  CLI::App app("Reruns the slice of a nanhound finding in other precisions",
               "nanhound-replay");
  app.set_version_flag("--version", NANHOUND_VERSION);
  app.require_subcommand(1);
  Flags flags = {.format = format};
  CLI::App* replay =
      AddCommand(app, "replay", "Compare the slice with fp32, op by op", flags);
  std::vector<std::string> precisions;
  for (const WhatIf& what_if : kWhatIfs) precisions.emplace_back(what_if.name);
  replay->add_option("--dtype", flags.dtypes, "Also run in this precision")
      ->check(CLI::IsMember(precisions))
      ->allow_extra_args(false);
  CLI::App* bisect = AddCommand(
      app, "bisect", "Find the fewest sites that must run in fp32", flags);
  bisect->add_option("-o,--output", flags.output,
                     "Where to write a verified fix");
  bisect->add_option("--from", flags.from, "A fix whose sites stay in fp32");
  bisect->add_flag("--margin", flags.margin,
                   "Keep a few more sites, if they make the fix more accurate");
  CLI::App* compare =
      AddCommand(app, "compare", "Compare a saved step with fp32", flags);
  compare->add_flag("--verdict", flags.only_verdict, "Look for no site");
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return {.status = app.exit(request)};
  }
  if (flags.paths.empty()) flags.paths = {"nanhound-out"};
  ReportCrashesAs(ErrorOutcome(
      "an op crashed on the arguments in the trace, which may be damaged",
      format));
  if (compare->parsed()) return CompareCommand(flags);
  return replay->parsed() ? ReplayCommand(flags) : BisectCommand(flags);
}

Outcome Main(int argc, char** argv) {
  // Found before parsing, so that a mistake in the flags is reported in it too.
  const auto has = [&](std::string_view flag) {
    return std::find(argv, argv + argc, flag) != argv + argc;
  };
  const Format format = has("--message") ? Format::kMessage
                        : has("--json")  ? Format::kJson
                                         : Format::kText;
  try {
    return ParseAndRun(argc, argv, format);
  } catch (const std::exception& error) {
    return ErrorOutcome(error.what(), format);
  }
}

}  // namespace
}  // namespace nanhound::replay

int main(int argc, char** argv) {
  const nanhound::replay::Outcome outcome = nanhound::replay::Main(argc, argv);
  std::cerr << outcome.err;
  std::cout << outcome.out << std::flush;
  // Without static destructors: after a GPU fault they abort, and the crash
  // report would follow a result that is complete.
  std::_Exit(std::cout ? outcome.status : nanhound::replay::kExitError);
}
