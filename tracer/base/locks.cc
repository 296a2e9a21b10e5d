#include "tracer/base/locks.h"

#include <pthread.h>

#include "tracer/base/cpython.h"

namespace nanhound {
namespace {

void LockTables() ABSL_EXCLUSIVE_LOCK_FUNCTION(TableMutex()) {
  TableMutex().lock();
}

void UnlockTables() ABSL_UNLOCK_FUNCTION(TableMutex()) {
  TableMutex().unlock();
}

}  // namespace

PlainMutex& TableMutex() {
  static PlainMutex& mutex = *[] {
    pthread_atfork(LockTables, UnlockTables, UnlockTables);
    return new PlainMutex;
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
