#include "tools/cli/process/signal_witness.h"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <ctime>
#include <fstream>
#include <iterator>
#include <string>

namespace nanhound {
namespace {

// Under its parent's name and arguments, `pkill nanhound` would reach both and
// be taken for a signal to the group.
void Rename() {
  constexpr char kName[] = "signal-witness";
  prctl(PR_SET_NAME, kName);
  std::ifstream file("/proc/self/cmdline");
  const std::string arguments(std::istreambuf_iterator<char>(file), {});
  if (arguments.empty()) return;
  std::strncpy(program_invocation_name, kName, arguments.size() - 1);
}

void Answer(int socket) {
  // A scheduler signals a job's processes one by one.
  constexpr timespec kPatience = {.tv_sec = 0, .tv_nsec = 50'000'000};
  char question = 0;
  while (recv(socket, &question, 1, 0) == 1) {
    sigset_t asked;
    sigemptyset(&asked);
    sigaddset(&asked, question);
    const char answer = sigtimedwait(&asked, nullptr, &kPatience) > 0 ? 1 : 0;
    send(socket, &answer, 1, MSG_NOSIGNAL);
  }
}

}  // namespace

SignalWitness::SignalWitness() {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) return;
  pid_ = fork();
  if (pid_ == 0) {
    close(ends[0]);
    Rename();
    Answer(ends[1]);
    _exit(0);
  }
  close(ends[1]);
  socket_ = ends[0];
}

SignalWitness::~SignalWitness() {
  if (socket_ >= 0) close(socket_);
  if (pid_ <= 0) return;
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

bool SignalWitness::AlsoReceived(int signal) const {
  const char question = static_cast<char>(signal);
  char answer = 0;
  return send(socket_, &question, 1, MSG_NOSIGNAL) == 1 &&
         recv(socket_, &answer, 1, 0) == 1 && answer != 0;
}

}  // namespace nanhound
