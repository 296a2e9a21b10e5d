#ifndef NANHOUND_TRACER_BASE_LOCKS_H_
#define NANHOUND_TRACER_BASE_LOCKS_H_

#include <mutex>

namespace nanhound {

// Guards the process-wide intern tables. It is a leaf: nothing that can wait
// for another lock, or for the GIL, runs under it. fork() holds it, so a child
// finds the tables whole.
std::mutex& TableMutex();

// A mutex whose holder may need the GIL, as it does to free a storage that
// Python has seen. So no thread waits for it while holding the GIL.
class GilAwareMutex {
 public:
  void lock();
  void unlock() { mutex_.unlock(); }

 private:
  std::mutex mutex_;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_BASE_LOCKS_H_
