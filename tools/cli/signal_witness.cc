#include "tools/cli/signal_witness.h"

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <ctime>

namespace nanhound {

SignalWitness::SignalWitness() {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) return;
  pid_ = fork();
  if (pid_ == 0) {
    dup2(ends[1], STDIN_FILENO);
    execl("/proc/self/exe", kProgramName.data(), nullptr);
    _exit(1);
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

int SignalWitness::Serve() {
  // A scheduler signals a job's processes one by one.
  constexpr timespec kPatience = {.tv_sec = 0, .tv_nsec = 50'000'000};
  char question = 0;
  while (recv(STDIN_FILENO, &question, 1, 0) == 1) {
    sigset_t asked;
    sigemptyset(&asked);
    sigaddset(&asked, question);
    const char answer = sigtimedwait(&asked, nullptr, &kPatience) > 0 ? 1 : 0;
    send(STDIN_FILENO, &answer, 1, MSG_NOSIGNAL);
  }
  return 0;
}

}  // namespace nanhound
