#include "tools/cli/process/process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "tools/cli/process/signal_witness.h"

namespace nanhound {
namespace {

// Blocks the signals that RunToEnd waits for, while it lives.
class HeldSignals {
 public:
  HeldSignals() {
    sigemptyset(&held_);
    for (const int signal :
         {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGCHLD}) {
      sigaddset(&held_, signal);
    }
    sigprocmask(SIG_BLOCK, &held_, &old_mask_);
    // An inherited SIG_IGN would discard the child's status.
    old_child_handler_ = std::signal(SIGCHLD, SIG_DFL);
  }
  HeldSignals(const HeldSignals&) = delete;
  HeldSignals& operator=(const HeldSignals&) = delete;
  ~HeldSignals() { Restore(); }

  void Restore() const {
    std::signal(SIGCHLD, old_child_handler_);
    sigprocmask(SIG_SETMASK, &old_mask_, nullptr);
  }
  // Negative if none came in a fifth of a second.
  int Wait() const {
    constexpr timespec kTimeout = {.tv_sec = 0, .tv_nsec = 200'000'000};
    return sigtimedwait(&held_, nullptr, &kTimeout);
  }
  int Poll() const {
    constexpr timespec kNow = {};
    return sigtimedwait(&held_, nullptr, &kNow);
  }

 private:
  sigset_t held_;
  sigset_t old_mask_;
  sighandler_t old_child_handler_;
};

bool AsksToEnd(int signal) {
  if (signal != SIGINT && signal != SIGTERM && signal != SIGHUP &&
      signal != SIGQUIT) {
    return false;
  }
  // An ignored signal, such as SIGHUP under nohup, is no request to end.
  struct sigaction action = {};
  sigaction(signal, nullptr, &action);
  return action.sa_handler != SIG_IGN;
}

// Returns errno. It allocates after fork(), which is safe with one thread.
int Execute(const Launch& launch) {
  unsetenv("NANHOUND_PYTHON");
  unsetenv("NANHOUND_TORCH");
  for (const auto& [name, value] : launch.variables) {
    setenv(name.c_str(), value.c_str(), /*replace=*/1);
  }
  if (launch.stdout_fd >= 0) dup2(launch.stdout_fd, STDOUT_FILENO);
  if (launch.stderr_fd >= 0) dup2(launch.stderr_fd, STDERR_FILENO);
  std::vector<char*> argv;
  argv.reserve(launch.command.size() + 1);
  for (const std::string& word : launch.command) {
    argv.push_back(const_cast<char*>(word.c_str()));
  }
  argv.push_back(nullptr);
  execvp(argv.front(), argv.data());
  return errno;
}

std::string StartError(const Launch& launch, int error) {
  return absl::StrCat("cannot run ", launch.command.front(), ": ",
                      std::strerror(error));
}

Exit RelaySignalsUntilExit(pid_t child, const HeldSignals& signals,
                           const SignalWitness& witness,
                           const std::function<void()>& poll) {
  Exit exit = {.pid = child};
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    const int signal = signals.Wait();
    if (signal < 0 && poll) poll();
    if (signal < 0 || signal == SIGCHLD) continue;
    if (AsksToEnd(signal)) exit.interrupt = signal;
    if (!witness.AlsoReceived(signal) || getpgid(child) != getpgrp()) {
      kill(child, signal);
    }
  }
  // A signal that ended the child may still be pending here, where it would
  // cut off the report.
  for (int signal = signals.Poll(); signal > 0; signal = signals.Poll()) {
    if (AsksToEnd(signal)) exit.interrupt = signal;
  }
  exit.signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
  exit.status = exit.signal != 0 ? 128 + exit.signal : WEXITSTATUS(status);
  return exit;
}

}  // namespace

absl::StatusOr<Exit> RunToEnd(const Launch& launch) {
  const HeldSignals signals;
  const SignalWitness witness;
  int error_pipe[2];
  if (pipe2(error_pipe, O_CLOEXEC) != 0) {
    return absl::InternalError(StartError(launch, errno));
  }
  const pid_t child = fork();
  if (child == 0) {
    // SIGKILL cannot be relayed.
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    signals.Restore();
    const int error = Execute(launch);
    [[maybe_unused]] const ssize_t sent =
        write(error_pipe[1], &error, sizeof error);
    _exit(error == ENOENT ? 127 : 126);
  }
  int error = errno;
  close(error_pipe[1]);
  const bool started = read(error_pipe[0], &error, sizeof error) <= 0;
  close(error_pipe[0]);
  if (child < 0) return absl::InternalError(StartError(launch, error));

  Exit exit = RelaySignalsUntilExit(child, signals, witness, launch.poll);
  if (!started) exit.start_error = StartError(launch, error);
  return exit;
}

absl::Status Become(const Launch& launch) {
  return absl::NotFoundError(StartError(launch, Execute(launch)));
}

void DieBy(int signal) {
  std::cout.flush();
  // A core of this process would overwrite the program's.
  const rlimit no_core = {};
  setrlimit(RLIMIT_CORE, &no_core);
  std::signal(signal, SIG_DFL);
  std::raise(signal);
  _exit(128 + signal);
}

std::string Describe(const Exit& exit) {
  if (exit.signal == 0) return absl::StrCat("exited with status ", exit.status);
  return absl::StrCat("was killed by signal ", exit.signal, " (",
                      strsignal(exit.signal), ")");
}

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::string Prepended(const std::string& entry, const char* name) {
  const std::string rest = Variable(name);
  return rest.empty() ? entry : absl::StrCat(entry, ":", rest);
}

}  // namespace nanhound
