// Samples the native stacks of chosen threads by the wall clock, for
// host_profile.py. It needs no performance counters and no ptrace, which
// virtual machines often lack. Start and stop it from one thread.
#include <execinfo.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdint>
#include <ctime>
#include <iterator>
#include <vector>

namespace {

std::vector<timer_t> timers;
void** rows = nullptr;
int row_count = 0;
int row_length = 0;
std::atomic<int> rows_taken = 0;

// backtrace() takes no lock once libgcc is loaded, from glibc 2.35 on.
void TakeSample(int) {
  const int64_t row = rows_taken++;
  if (row >= row_count) return;
  constexpr int kOwnFrames = 2;  // This one, and the return from the signal.
  void* frames[256];
  const int count = backtrace(frames, std::size(frames)) - kOwnFrames;
  std::copy_n(frames + kOwnFrames, std::clamp(count, 0, row_length),
              rows + row * row_length);
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Fills one row of the zeroed `table` with each stack, innermost frame first.
// The caller keeps it until stop_sampling(). Nonzero on failure, with errno.
int start_sampling(const int* threads, int thread_count, int period_ns,
                   void** table, int count, int length) {
  void* frame = nullptr;
  backtrace(&frame, 1);
  rows = table;
  row_count = count;
  row_length = length;
  rows_taken = 0;
  std::signal(SIGPROF, TakeSample);
  const itimerspec period = {{0, period_ns}, {0, period_ns}};
  for (int i = 0; i < thread_count; ++i) {
    sigevent event = {};
    event.sigev_notify = SIGEV_THREAD_ID;
    event.sigev_signo = SIGPROF;
    event._sigev_un._tid = threads[i];
    timer_t timer = nullptr;
    if (timer_create(CLOCK_MONOTONIC, &event, &timer) != 0) return 1;
    timers.push_back(timer);
    if (timer_settime(timer, 0, &period, nullptr) != 0) return 1;
  }
  return 0;
}

// Returns how many rows were filled.
int stop_sampling() {
  for (const timer_t timer : timers) timer_delete(timer);
  timers.clear();
  return std::min<int>(rows_taken.exchange(row_count), row_count);
}

}  // extern "C"
#pragma GCC visibility pop
