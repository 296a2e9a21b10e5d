#include "replay/crash_report.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <tuple>
#include <utility>

namespace nanhound::replay {
namespace {

const Outcome* crash_outcome = nullptr;
std::atomic_flag reporting;

void Report(int /*signal*/) {
  // A parallel kernel crashes on all of its threads at once.
  while (reporting.test_and_set()) pause();
  std::ignore = write(STDOUT_FILENO, crash_outcome->out.data(),
                      crash_outcome->out.size());
  std::ignore = write(STDERR_FILENO, crash_outcome->err.data(),
                      crash_outcome->err.size());
  _exit(crash_outcome->status);
}

}  // namespace

void ReportCrashesAs(Outcome outcome) {
  crash_outcome = new Outcome(std::move(outcome));
  for (const int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) {
    std::signal(number, Report);
  }
}

}  // namespace nanhound::replay
