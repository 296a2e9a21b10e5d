// The tracer runs on the program's threads, among the program's own locks: the
// GIL, and whatever fork() finds held. absl::Mutex knows of neither, so the
// tracer has two mutexes of its own. Clang checks their annotations in the lint
// step, which sees a mutex as held only under a `Lock`, not a std::lock_guard.
#ifndef NANHOUND_TRACER_BASE_LOCKS_H_
#define NANHOUND_TRACER_BASE_LOCKS_H_

#include <mutex>

#include "absl/base/thread_annotations.h"

namespace nanhound {

// A mutex whose holder never waits for the GIL, so any thread may wait for it.
class ABSL_LOCKABLE PlainMutex {
 public:
  void lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { mutex_.lock(); }
  void unlock() ABSL_UNLOCK_FUNCTION() { mutex_.unlock(); }

 private:
  std::mutex mutex_;
};

// Guards the process-wide tables. Take no other lock under it. fork() holds it,
// so a child finds the tables whole.
PlainMutex& TableMutex();

// A mutex whose holder may need the GIL, as it does to free a storage that
// Python has seen. So a thread gives the GIL up while it waits for this.
class ABSL_LOCKABLE GilAwareMutex {
 public:
  void lock() ABSL_EXCLUSIVE_LOCK_FUNCTION();
  void unlock() ABSL_UNLOCK_FUNCTION() { mutex_.unlock(); }
  // Tells Clang that a lambda runs under its caller's lock. It checks nothing.
  void AssumeHeld() const ABSL_ASSERT_EXCLUSIVE_LOCK() {}

 private:
  std::mutex mutex_;
};

// Holds either mutex for a scope: `const Lock lock(TableMutex());`.
template <typename Mutex>
class ABSL_SCOPED_LOCKABLE Lock {
 public:
  explicit Lock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex)
      : mutex_(mutex) {
    mutex_.lock();
  }
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
  ~Lock() ABSL_UNLOCK_FUNCTION() { mutex_.unlock(); }

 private:
  Mutex& mutex_;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_BASE_LOCKS_H_
