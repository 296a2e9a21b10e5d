#ifndef NANHOUND_TRACER_RECORD_SCAN_QUEUE_H_
#define NANHOUND_TRACER_RECORD_SCAN_QUEUE_H_

#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "kernels/scanner.h"
#include "tracer/base/coverage.h"
#include "tracer/base/device.h"
#include "tracer/record/scanners.h"
#include "tracer/tape/restore.h"
#include "tracer/tape/tape.h"

namespace nanhound {

// Whether no element of the op's result is larger than all of its first input.
bool OnlySpreads(const Op& op);

// A stream can be stuck on a peer that waits for this host to move on.
inline constexpr absl::Duration kScanPatience = absl::Seconds(30);

// Gets a census for what each op wrote, and hands the ops back in order.
//
// Ops wait, open, until they are flushed as a batch. By then most of their
// outputs have a witness: another output that would be dirty if they were. Only
// values with no witness in the batch are scanned. If a witness turns out
// dirty, those it stood for are scanned too, which is why the tape holds them.
//
// Guarded by the Tracer's lock. It must outlive every Op.
class ScanQueue {
 public:
  ScanQueue(int cpu_delay_polls, Coverage* coverage);

  // Null, with the loss recorded, if the device cannot be scanned.
  Scanner* ScannerFor(c10::Device device);
  Scanners* scanners() { return &scanners_; }

  // Takes an op that has run. Its `passed_on` inputs get their witness.
  void Add(Shared<Op> op);

  // Asks for the operand's census, unless it is known or on its way. The data
  // must not be overwritten until the next Submit().
  void Request(const Operand& operand);
  // The same, but only `elements` are scanned, and the value must be open.
  void Request(const Operand& operand, Scannable elements);
  void Submit();
  // The value's census will never be known.
  void GiveUp(Value& value);

  void FlushAll() { Flush(ops_.size()); }
  // Flushes the first open ops, up to the cheapest cut. A cut costs the scans
  // that a later one might spare, as a share of the bytes written before it.
  // Does nothing if all cost more than `most_cost`, unless that is kAnyCost.
  void FlushSome(double most_cost);
  static constexpr double kAnyCost = 1;

  // The oldest op, if all that is needed to judge it is known. It must be
  // judged before the next call. Never waits.
  Shared<Op> PopSettled();

  // Waits until PopSettled() can get further. Requires flushed ops.
  void WaitForOldest();

  // Gives up on all that is not known yet: every op can then be popped.
  void Abandon();

  // Looks whether a kernel has destroyed the context. It waits for the device.
  void CheckHealth(c10::Device device);
  // Not OK once one has.
  const absl::Status& health() const { return health_; }

  const std::deque<Shared<Op>>& ops() const { return ops_; }
  size_t flushed_ops() const { return flushed_; }
  size_t open_ops() const { return ops_.size() - flushed_; }
  int64_t open_bytes() const { return open_bytes_; }

 private:
  struct Batch {
    c10::Device device;
    Stream stream = nullptr;
    bool sums_squares = false;  // That slows all the items of a launch.
    std::vector<ScanItem> items;
    std::vector<Shared<Value>> values;
    std::vector<at::Tensor> restored;
    std::unique_ptr<PendingScan> scan;
  };

  void Flush(size_t end);
  void Collect();
  bool Resolve(const Op& op);
  bool ResolveOutput(const Operand& output);
  bool ResolveInputs(const Op& op);
  bool KernelsEnded(const Op& op);
  void RescanBehindDirtyWitnesses();

  Coverage* const coverage_;
  Scanners scanners_;
  std::deque<Shared<Op>> ops_;  // The flushed ones, then the open.
  size_t flushed_ = 0;
  int64_t open_bytes_ = 0;
  uint64_t added_ = 0;
  uint64_t abandoned_ = 0;  // No answer is awaited for the first this many.
  std::vector<Batch> requested_;
  std::deque<Batch> in_flight_;
  bool waiting_for_scan_ = false;
  absl::Status health_;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_RECORD_SCAN_QUEUE_H_
