#ifndef NANHOUND_TRACER_RECORD_WINDOW_H_
#define NANHOUND_TRACER_RECORD_WINDOW_H_

#include <array>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "tracer/base/coverage.h"
#include "tracer/base/device.h"
#include "tracer/record/scan_queue.h"
#include "tracer/record/window_budget.h"
#include "tracer/tape/memory_ledger.h"
#include "tracer/tape/tape.h"

namespace nanhound {

// What `watch` may hold between incidents. With its scanners' own memory, that
// stays under a hundredth of the device.
inline constexpr double kFrugalShare = 1.0 / 128;

using Ledgers = std::array<MemoryLedger, kDeviceSlots>;

// Keeps ops on the tape for as long as a byte budget allows: first until their
// verdicts are in, then as the possible ancestors of a birth in the same step.
// Guarded by the Tracer's lock.
class Window {
 public:
  class Listener {
   public:
    virtual ~Listener() = default;
    // Called for each op, in order, once its verdicts are in.
    virtual void OnSettled(const Shared<Op>& op) = 0;
    // Whether it holds ops of a chain, which may go on into the next step.
    virtual bool HoldsSome() const = 0;
    // Lets go of some ops that it holds. False if it holds none.
    virtual bool ReleaseSome() = 0;
    // For every op that is about to be evicted.
    virtual void OnEvicted(const Shared<Op>&) {}
    // Frees memory that costs no evidence. False if there was none.
    virtual bool ReleaseSpare() { return false; }
    // A settled op is about to be evicted for want of room.
    virtual void OnCrowdedOut(const Shared<Op>&) {}
  };

  // The pointees must outlive it. With no `budget`, each device gets
  // WindowBudget's default.
  Window(std::optional<int64_t> budget, Ledgers* ledgers, ScanQueue* scans,
         Listener* listener, Coverage* coverage);

  // Takes an op that has run. It waits only if the window is over its budget,
  // and then only for the oldest verdicts.
  void Append(Shared<Op> op);

  // Settles the ops whose verdicts are in.
  void Poll();
  // For an op that was popped from the verdicts by hand.
  void Settle(Shared<Op> op);
  // Settles every op, unless the device is lost.
  void Drain();
  // Also frees all that is held. False if nothing was.
  bool Release();

  // The tape has begun to hold a storage, which the program may drop any time.
  void NoteHeld(c10::Device device, int64_t bytes) {
    AccountOf(device).unswept += bytes;
  }
  // Frees what it must for copies of `bytes`, and says how many bytes fit.
  int64_t MakeRoom(c10::Device device, int64_t bytes);

  // Leaving the optimizer gives back what was borrowed for it, which may wait.
  void SetPhase(pb::Phase phase);
  void EndStep();

  // With no backward pass, no op reads what was made a whole pass ago, so fewer
  // settled ops are kept. They are then freed while still in the cache.
  void SetInference(bool inference) { inference_ = inference; }

  // A frugal window keeps to kFrugalShare of a GPU, at the cost of waiting for
  // more verdicts.
  void SetFrugal(bool frugal);
  bool frugal() const { return frugal_; }
  // Call it before an op allocates its results.
  void BeforeOp() {
    if (frugal_) SweepIfLarge();
  }

  // Oldest first.
  const std::deque<Shared<Op>>& settled() const { return settled_; }

  void LimitBudget(int64_t bytes) { wanted_budget_ = bytes; }

 private:
  struct Account {
    int64_t between_sweeps() const { return budget.base() / 8; }

    WindowBudget budget;
    int64_t unswept = 0;  // Bytes taken on since the ledger was last exact.
    int64_t largest_shared = 0;  // Of the storages that the program held then.
  };

  Account& AccountOf(c10::Device device);
  void Sweep(c10::Device device, int64_t room);
  void SweepIfLarge();
  void UpdateBudget(c10::Device device);
  void EvictSpent(int64_t weight);
  void EvictOldest();

  std::optional<int64_t> wanted_budget_;
  Ledgers* const ledgers_;
  ScanQueue* const scans_;
  Listener* const listener_;
  Coverage* const coverage_;
  std::array<Account, kDeviceSlots> accounts_;
  std::vector<c10::Device> devices_;  // Those in use.
  std::deque<Shared<Op>> settled_;
  int64_t settled_bytes_ = 0;
  int64_t weight_to_evict_ = 0;  // Negative after a long op has left.
  bool in_optimizer_ = false;
  bool inference_ = false;
  bool frugal_ = false;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_RECORD_WINDOW_H_
