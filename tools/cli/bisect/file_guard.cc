#include "tools/cli/bisect/file_guard.h"

#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstddef>
#include <cstring>
#include <future>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "proto/base/status_macros.h"
#include "tools/cli/bisect/file_calls.h"
#include "tools/cli/bisect/trial_files.h"

namespace nanhound {
namespace {

#ifdef __aarch64__
constexpr uint32_t kOwnArchitecture = AUDIT_ARCH_AARCH64;
#else
constexpr uint32_t kOwnArchitecture = AUDIT_ARCH_X86_64;
#endif

// From Linux 5.19 on: a signal does not restart a call that is being answered.
constexpr unsigned kWaitKillable = 1U << 5;

// For helpers that end just after the program, as multiprocessing's do.
constexpr std::chrono::seconds kGrace(2);

absl::Status SeccompError() {
  return absl::UnavailableError(
      absl::StrCat("seccomp notification: ", std::strerror(errno)));
}

std::vector<sock_filter> FileCallFilter() {
  constexpr uint32_t kRefuse = SECCOMP_RET_ERRNO | ENOSYS;
  std::vector<sock_filter> filter = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, arch)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, kOwnArchitecture, 1, 0),
      BPF_STMT(BPF_RET | BPF_K, kRefuse),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr))};
  const auto on = [&](uint32_t call, uint32_t action) {
    filter.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1));
    filter.push_back(BPF_STMT(BPF_RET | BPF_K, action));
  };
  for (const int call : GuardedCalls()) on(call, SECCOMP_RET_USER_NOTIF);
  // These could change files unseen. Their users fall back on older calls.
  on(SYS_openat2, kRefuse);
  on(SYS_io_uring_setup, kRefuse);
  filter.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
  return filter;
}

// Filters the calling thread and all that it starts, for good. Returns the
// descriptor from which their calls are read.
absl::StatusOr<int> FilterThisThread() {
  std::vector<sock_filter> filter = FileCallFilter();
  const sock_fprog program = {static_cast<uint16_t>(filter.size()),
                              filter.data()};
  if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0) return SeccompError();
  for (const unsigned flags : {kWaitKillable, 0U}) {
    const auto listener =
        syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER,
                SECCOMP_FILTER_FLAG_NEW_LISTENER | flags, &program);
    if (listener >= 0) return static_cast<int>(listener);
  }
  return SeccompError();
}

// Answers calls until `done` is readable and the last filtered process is gone.
void Serve(int listener, int done, TrialFiles& files) {
  using Clock = std::chrono::steady_clock;
  constexpr int kPollMilliseconds = 100;
  auto deadline = Clock::time_point::max();
  pollfd watched[] = {{listener, POLLIN, 0}, {done, POLLIN, 0}};
  while (Clock::now() < deadline) {
    if (poll(watched, 2, kPollMilliseconds) <= 0) continue;
    if ((watched[0].revents & POLLIN) != 0) {
      AnswerNextCall(listener, files);
    } else if ((watched[0].revents & POLLHUP) != 0) {
      return;
    }
    if (watched[1].revents != 0) {
      watched[1].fd = -1;
      deadline = Clock::now() + kGrace;
    }
  }
}

}  // namespace

absl::Status CheckFileGuard() {
  return std::async(std::launch::async,
                    []() -> absl::Status {
                      NANHOUND_ASSIGN_OR_RETURN(const int listener,
                                                FilterThisThread());
                      const absl::Cleanup close_it = [&] { close(listener); };
                      // A kernel that can hand over a descriptor knows no such
                      // call.
                      seccomp_notif_addfd probe = {
                          .srcfd = static_cast<uint32_t>(listener)};
                      ioctl(listener, SECCOMP_IOCTL_NOTIF_ADDFD, &probe);
                      return errno == ENOENT ? absl::OkStatus()
                                             : SeccompError();
                    })
      .get();
}

absl::Status WithFileGuard(const std::filesystem::path& scratch,
                           const std::filesystem::path& copies,
                           absl::FunctionRef<void()> run) {
  // Signals must reach the thread that waits for the program, and none may end
  // this process before TrialFiles has tidied up.
  sigset_t all;
  sigset_t original;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &original);
  const absl::Cleanup unblock = [&] {
    pthread_sigmask(SIG_SETMASK, &original, nullptr);
  };
  TrialFiles files(std::filesystem::canonical(scratch), copies);
  const int done = eventfd(0, EFD_CLOEXEC);
  if (done < 0) return SeccompError();
  const absl::Cleanup close_done = [&] { close(done); };

  std::promise<absl::StatusOr<int>> filtered;
  std::future<void> worker = std::async(std::launch::async, [&] {
    const absl::StatusOr<int> listener = FilterThisThread();
    filtered.set_value(listener);
    if (!listener.ok()) return;
    const absl::Cleanup finish = [&] { eventfd_write(done, 1); };
    pthread_sigmask(SIG_SETMASK, &original, nullptr);
    run();
  });
  NANHOUND_ASSIGN_OR_RETURN(const int listener, filtered.get_future().get());
  Serve(listener, done, files);
  close(listener);
  worker.get();
  return absl::OkStatus();
}

}  // namespace nanhound
