#include "tracer/record/scan_queue.h"

#include <algorithm>
#include <utility>

namespace nanhound {
namespace {

using State = Value::State;

// A smaller tensor is read again in less time than a launch takes.
constexpr int64_t kLeastBytesToSumApart = 16 << 20;

Value& LastWitness(Value& value) {
  Value* last = &value;
  while (last->state == State::kOpen && last->witness) {
    last = last->witness.get();
  }
  return *last;
}

bool Clears(const Value& witness) {
  return witness.state == State::kKnown && !witness.unknown && !witness.dirty();
}

bool MayInherit(const Value& value) {
  return value.taint || std::any_of(value.sources.begin(), value.sources.end(),
                                    [](const auto& source) {
                                      return source->taint != nullptr;
                                    });
}

// Whether it may be a weight's gradient, whose norm the history wants.
bool WantsSquares(const Operand& operand) {
  const Value& value = *operand.value;
  if (operand.dtype != at::kFloat || value.read || value.other_rows)
    return false;
  return value.unscaled ||
         (value.gradient && operand.bytes() >= kLeastBytesToSumApart);
}

}  // namespace

bool OnlySpreads(const Op& op) {
  const auto is_float = [](const Operand& input) {
    return c10::isFloatingType(input.dtype);
  };
  return op.kind()->spreads && op.gives_sparse &&
         std::count_if(op.inputs.begin(), op.inputs.end(), is_float) == 1;
}

ScanQueue::ScanQueue(int cpu_delay_polls, Coverage* coverage)
    : coverage_(coverage), scanners_(cpu_delay_polls) {}

Scanner* ScanQueue::ScannerFor(c10::Device device) {
  const absl::StatusOr<Scanner*> scanner = scanners_.For(device);
  if (scanner.ok()) return *scanner;
  coverage_->Fault(Gap::kGpuNotScanned, scanner.status().message());
  return nullptr;
}

void ScanQueue::Add(Shared<Op> op) {
  ++added_;
  const Operand* first_float = nullptr;
  for (const Operand& output : op->outputs) {
    output.value->order = added_;
    if (first_float == nullptr && output.value->is_float) first_float = &output;
  }
  for (const Operand& input : op->inputs) {
    if (!input.value) continue;
    Value& value = *input.value;
    value.read = true;
    if (!input.passed_on || first_float == nullptr) continue;
    if (value.state != State::kOpen || value.witness) continue;
    // Outputs are in the order of their positions, unless some were empty.
    const size_t position = std::max(op->PositionOf(input), 0);
    if (position >= op->outputs.size()) continue;
    const Operand& output =
        op->kind()->info.is_foreach() ? op->outputs[position] : *first_float;
    if (op->PositionOf(output) == op->PositionOf(input) &&
        output.value->state != State::kLazy && PassRulesHoldFor(output.dtype)) {
      value.witness = output.value;
    }
  }
  if (first_float != nullptr && !op->promoted &&
      (op->kind()->keeps_finite || OnlySpreads(*op))) {
    const Shared<Value>& input = op->inputs.front().value;
    if (input && input->entry == ValueSource::kComputed &&
        first_float->value->state == State::kOpen) {
      first_float->value->witness = input;
    }
  }
  open_bytes_ += op->written_bytes;
  ops_.push_back(std::move(op));
}

void ScanQueue::Request(const Operand& operand) {
  Value& value = *operand.value;
  if (value.state != State::kLazy && value.state != State::kOpen) return;
  absl::StatusOr<Scannable> elements = RestoreForScan(operand);
  if (!elements.ok()) return GiveUp(value);
  Request(operand, *std::move(elements));
}

void ScanQueue::Request(const Operand& operand, Scannable elements) {
  operand.value->witness.reset();
  operand.value->state = State::kScanning;
  const bool is_part = operand.value->other_rows != nullptr;
  const bool squares = WantsSquares(operand);
  auto batch = std::find_if(
      requested_.begin(), requested_.end(), [&](const Batch& other) {
        return other.device == operand.device &&
               other.stream == operand.stream && other.sums_squares == squares;
      });
  if (batch == requested_.end()) {
    batch = requested_.insert(batch,
                              Batch{operand.device, operand.stream, squares});
  }
  elements.item.wants_squares = operand.value->has_squares = squares;
  coverage_->scanned_bytes +=
      is_part ? elements.owner.nbytes() : operand.bytes();
  batch->items.push_back(std::move(elements.item));
  batch->values.push_back(operand.value);
  if (elements.owner.defined()) {
    batch->restored.push_back(std::move(elements.owner));
  }
}

void ScanQueue::Submit() {
  for (Batch& batch : std::exchange(requested_, {})) {
    if (Scanner* scanner = ScannerFor(batch.device)) {
      auto scan = scanner->Scan(batch.items, batch.stream);
      if (scan.ok()) {
        batch.scan = *std::move(scan);
        in_flight_.push_back(std::move(batch));
        continue;
      }
      CheckHealth(batch.device);
      if (health_.ok()) {
        coverage_->Fault(Gap::kScanNotQueued, scan.status().message());
      }
    }
    for (const auto& value : batch.values) GiveUp(*value);
  }
}

void ScanQueue::GiveUp(Value& value) {
  if (value.state != State::kLazy && health_.ok()) {
    coverage_->Miss(Gap::kGoneBeforeScan);
  }
  value.state = State::kKnown;
  value.unknown = true;
  value.witness.reset();
}

void ScanQueue::Flush(size_t end) {
  const uint64_t last = added_ - (ops_.size() - end);
  for (; flushed_ < end; ++flushed_) {
    const Op& op = *ops_[flushed_];
    open_bytes_ -= op.written_bytes;
    for (const Operand& output : op.outputs) {
      const Value& value = *output.value;
      if (value.state != State::kOpen) continue;
      if (op.scan_all || !value.witness || value.witness->order > last) {
        Request(output);
      }
    }
  }
  Submit();
}

void ScanQueue::FlushSome(double most_cost) {
  const size_t open = open_ops();
  const uint64_t first = added_ - open + 1;
  // The bytes that need no scan once the op at each index is in the batch.
  std::vector<int64_t> cleared(open);
  int64_t written = 0;
  int64_t crossing = 0;
  size_t best = 0;
  double best_cost = most_cost;
  // The newest op stays open: its outputs have had no chance of a witness.
  for (size_t i = 0; i + 1 < open; ++i) {
    const Op& op = *ops_[flushed_ + i];
    written += op.written_bytes;
    for (const Operand& output : op.outputs) {
      const Value& value = *output.value;
      if (value.state != State::kOpen) continue;
      // If its first reader was no witness, it is unlikely to get one.
      if (op.scan_all || (value.read && !value.witness)) continue;
      crossing += output.bytes();
      if (value.witness) {
        cleared[std::max(value.witness->order, value.order) - first] +=
            output.bytes();
      }
    }
    crossing -= cleared[i];
    const double cost = static_cast<double>(crossing) / (written + 1);
    if ((written * 3 >= open_bytes_ || i * 2 >= open) && cost <= best_cost) {
      best = i + 1;
      best_cost = cost;
    }
  }
  if (best > 0) {
    Flush(flushed_ + best);
  } else if (most_cost == kAnyCost) {
    FlushAll();
  }
}

void ScanQueue::Collect() {
  for (auto batch = in_flight_.begin(); batch != in_flight_.end();) {
    if (!batch->scan->Ready()) {
      ++batch;
      continue;
    }
    const std::vector<Census>& answer = batch->scan->answer();
    for (size_t i = 0; i < answer.size(); ++i) {
      Value& value = *batch->values[i];
      value.census = answer[i];
      value.measured = true;
      value.state = State::kKnown;
    }
    batch = in_flight_.erase(batch);
    waiting_for_scan_ = false;
  }
}

Shared<Op> ScanQueue::PopSettled() {
  while (flushed_ > 0) {
    const bool abandoned = added_ - ops_.size() < abandoned_;
    if (waiting_for_scan_) Collect();
    // After a failed kernel the ops stay, so that the culprit can be found.
    if (waiting_for_scan_ || (!health_.ok() && !abandoned)) return nullptr;
    if (abandoned || Resolve(*ops_.front())) {
      Shared<Op> op = std::move(ops_.front());
      ops_.pop_front();
      --flushed_;
      return op;
    }
    Submit();
    if (in_flight_.empty()) return nullptr;
    waiting_for_scan_ = true;
  }
  return nullptr;
}

bool ScanQueue::Resolve(const Op& op) {
  for (const Operand& output : op.outputs) {
    if (!ResolveOutput(output)) return false;
  }
  return ResolveInputs(op) && KernelsEnded(op);
}

bool ScanQueue::ResolveOutput(const Operand& output) {
  Value& value = *output.value;
  if (value.other_rows && value.state == State::kKnown) {
    const Shared<Value> others = std::move(value.other_rows);
    value.measured &= others->measured;
    value.census.max_abs =
        std::max(value.census.max_abs, others->census.max_abs);
    if (others->state == State::kLazy && Clears(value)) {
      value.state = State::kLazy;
      value.entry = ValueSource::kUnseen;
    } else if (!Clears(*others)) {
      // Only a scan of it all can tell whether the bad rows were overwritten.
      value.state = State::kOpen;
      Request(output);
    }
  }
  if (value.state != State::kOpen) return value.state != State::kScanning;
  const Value& witness = LastWitness(value);
  if (witness.state == State::kScanning) return false;
  if (!Clears(witness)) {
    RescanBehindDirtyWitnesses();
    return value.state == State::kKnown;
  }
  Shared<Value> keep_alive;
  for (Value* next = &value; next->state == State::kOpen;
       next = keep_alive.get()) {
    next->state = State::kKnown;
    keep_alive = std::exchange(next->witness, nullptr);
  }
  return true;
}

void ScanQueue::RescanBehindDirtyWitnesses() {
  // A request cuts the value's link, so older values come first. The few whose
  // witness is older than they are get their turn in a later call.
  for (size_t i = 0; i < flushed_; ++i) {
    for (const Operand& output : ops_[i]->outputs) {
      if (output.value->state != State::kOpen) continue;
      const Value& witness = LastWitness(*output.value);
      if (witness.state != State::kScanning && !Clears(witness)) {
        Request(output);
      }
    }
  }
}

bool ScanQueue::ResolveInputs(const Op& op) {
  bool suspect = op.kind() == nullptr || !op.error.empty();
  for (const Operand& output : op.outputs) {
    suspect |= output.value->dirty() || output.dtype == at::kBool ||
               (output.value->from_float && op.kind()->taints_integers);
  }
  bool known = true;
  for (const Operand& input : op.inputs) {
    if (!input.value) continue;
    const Value& value = *input.value;
    if (value.state == State::kLazy &&
        ((suspect && !value.covered_by_writes) || MayInherit(value))) {
      Request(input);
    }
    known &= value.state != State::kScanning;
  }
  return known;
}

bool ScanQueue::KernelsEnded(const Op& op) {
  for (const IndexGuard& guard : op.guards) {
    if (!guard.check->Ready()) return false;
    if (guard.check->answer() && op.error.empty()) {
      CheckHealth(guard.device);
      if (!health_.ok()) return false;
    }
  }
  return (!op.started || op.started->Ready()) &&
         (!op.finished || op.finished->Ready());
}

void ScanQueue::WaitForOldest() {
  absl::Status status;
  if (!in_flight_.empty()) {
    status = in_flight_.front().scan->Wait(kScanPatience);
  } else {
    const Op& op = *ops_.front();
    for (const IndexGuard& guard : op.guards) {
      status.Update(guard.check->Wait(kScanPatience));
    }
    if (op.started) status.Update(op.started->Wait(kScanPatience));
    if (op.finished) status.Update(op.finished->Wait(kScanPatience));
  }
  if (absl::IsAborted(status)) {
    health_.Update(status);
  } else if (!status.ok()) {
    coverage_->Fault(Gap::kDeviceSilent, "the device did not answer");
    Abandon();
  }
}

void ScanQueue::Abandon() {
  Collect();
  for (const Batch& batch : in_flight_) {
    for (const auto& value : batch.values) GiveUp(*value);
  }
  in_flight_.clear();
  for (const auto& op : ops_) {
    for (const Operand& output : op->outputs) {
      if (output.value->state == State::kOpen ||
          std::exchange(output.value->other_rows, nullptr)) {
        GiveUp(*output.value);
      }
    }
  }
  waiting_for_scan_ = false;
  flushed_ = ops_.size();
  open_bytes_ = 0;
  abandoned_ = added_;
}

void ScanQueue::CheckHealth(c10::Device device) {
  if (health_.ok()) health_ = SynchronizeDevice(device);
}

}  // namespace nanhound
