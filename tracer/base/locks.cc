#include "tracer/base/locks.h"

#include <pthread.h>

#include "tracer/base/cpython.h"

namespace nanhound {

std::mutex& TableMutex() {
  static std::mutex& mutex = *[] {
    const auto unlock = [] { TableMutex().unlock(); };
    pthread_atfork([] { TableMutex().lock(); }, unlock, unlock);
    return new std::mutex;
  }();
  return mutex;
}

void GilAwareMutex::lock() {
  if (mutex_.try_lock()) return;
  void* released = ThreadRunsPython() && PyGILState_Check() != 0
                       ? PyEval_SaveThread()
                       : nullptr;
  mutex_.lock();
  if (released != nullptr) PyEval_RestoreThread(released);
}

}  // namespace nanhound
