// The records on the tape. They are all guarded by the Tracer's lock.
//
// Ownership runs one way, from an op to its values and to older ops. A Value
// holds no tensor data and may outlive its op; an Operand holds the data.
#ifndef NANHOUND_TRACER_TAPE_TAPE_H_
#define NANHOUND_TRACER_TAPE_TAPE_H_

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels/scanner.h"
#include "tracer/base/pool.h"
#include "tracer/base/region.h"
#include "tracer/ops/op_traits.h"
#include "tracer/site/op_context.h"
#include "tracer/tape/taint.h"

namespace nanhound {

class Selection;
class StorageVersion;
struct Value;

struct ValueOnChain {
  Chain chain;
  Shared<Value> value;
};

// The contents of one region of a storage, from one write to the next.
struct Value {
  enum class State : uint8_t {
    kLazy,      // Scanned only if someone comes to need its census.
    kOpen,      // Needs a verdict, by a scan or through its witness.
    kScanning,  // A scan is queued.
    kKnown,     // `census` is final, or will never be known.
  };

  explicit Value(Region&& where) : region(std::move(where)) {}

  c10::ScalarType dtype() const {
    return static_cast<c10::ScalarType>(region.dtype);
  }
  bool dirty() const { return !census.clean(); }
  // Whether it holds nothing but zeros and -inf.
  bool is_mask() const {
    return measured && census.nan == 0 && census.pos_inf == 0 &&
           census.max_abs == 0;
  }
  // Null unless it is known to be on a chain.
  const Taint* chains() const { return judged ? taint.get() : nullptr; }

  Region region;
  ValueSource entry = ValueSource::kComputed;
  State state = State::kLazy;
  bool is_float = false;
  bool measured = false;     // It was scanned, so max_abs is right too.
  bool unscaled = false;     // GradScaler has just made it ready for an update.
  bool has_squares = false;  // And so is the sum of its squares.
  bool unknown = false;      // It was lost before it could be scanned.
  bool judged = false;       // `taint` is final.
  bool read = false;         // By an op that has run.
  // Its sources hold all its bytes, and can be trusted.
  bool covered_by_writes = false;
  bool from_float = false;     // An integer that descends from a cast float.
  bool gradient = false;       // It scales with the loss given to backward().
  bool from_backward = false;  // An op of a backward pass computed it.
  bool dtype_by_autocast = false;
  uint32_t output = 0;  // Which of its producer's outputs it is.
  uint64_t order = 0;   // Its producer's place on the tape.
  int64_t step = 0;
  Census census;
  // The op that gave it its dtype; if it was not computed, the op it entered
  // by.
  OpSite place;
  Weak<Op> producer;
  // Another value that would be dirty if this one were.
  Shared<Value> witness;
  // If an op wrote only some rows, and only those are scanned: the value that
  // the other rows belong to. Null again once the op has settled. If those were
  // never looked at and the rows are clean, this one then counts as unseen too.
  Shared<Value> other_rows;
  // For a read that matches no single write: the writes that it overlaps.
  PoolVector<Shared<Value>> sources;
  // Null if it is clean. Until a lazy value is judged, what it may hold.
  std::unique_ptr<Taint> taint;
  // For truth values and single integers: what they were derived from. It is no
  // part of the chain, since a mask that skips the NaNs spoils nothing.
  std::unique_ptr<ValueOnChain> comparison;
};

// What the front end says a tensor is, with its name in SiteTable.
struct Role {
  pb::Damage::Type type = pb::Damage::NONE;
  uint32_t name = 0;
  bool gradient = false;  // It is that parameter's gradient.
};

// One tensor that an op took or wrote.
struct Operand {
  Operand(size_t its_slot, int its_position)
      : position(its_position), slot(static_cast<uint16_t>(its_slot)) {}

  c10::IntArrayRef sizes() const { return {shape.data(), shape.size() / 2}; }
  c10::IntArrayRef strides() const {
    return {shape.data() + shape.size() / 2, shape.size() / 2};
  }
  int64_t bytes() const { return value ? value->region.bytes() : 0; }

  // Both are null if the op did not read it, or it is empty or not strided.
  Shared<Value> value;
  Shared<StorageVersion> version;
  c10::SmallVector<int64_t, 8> shape;  // The sizes, then the strides.
  int64_t offset = 0;
  uint64_t storage = 0;           // An id; 0 if it has none that can be traced.
  const void* address = nullptr;  // Of its first element.
  Stream stream = nullptr;
  Role role;
  int32_t position = -1;  // In a list.
  uint16_t slot = 0;      // Which argument; or, unless in place, which result.
  uint32_t index = 0;     // Among the op's tensor results, unless in place.
  c10::Device device = c10::kCPU;
  c10::ScalarType dtype = at::kFloat;
  bool conjugate = false;
  bool negative = false;
  bool opaque = false;  // It is not a plain strided tensor.
  bool in_place = false;
  bool passed_on = false;
  // Its memory can change or vanish with no op, as NumPy's can. It is not held.
  bool borrowed = false;
  // For an output with a role: what it overwrote.
  Shared<Value> replaced;
};

// A look at an index argument, queued ahead of the op.
struct IndexGuard {
  c10::Device device;
  size_t argument = 0;
  const void* address = nullptr;
  int64_t low = 0;
  int64_t high = 0;
  std::unique_ptr<PendingIndexCheck> check;
};

// An op, or a check: an entry with no kind, which asks about its inputs.
struct Op {
  const OpTraits* kind() const { return context.own.op; }
  // Whether outputs at `position` are computed from `operand`.
  bool Joins(const Operand& operand, int position) const {
    return position < 0 || operand.position < 0 ||
           operand.position == position || !kind()->info.is_foreach();
  }
  // -1 unless the op's list positions stand apart.
  int PositionOf(const Operand& operand) const {
    return kind() && kind()->info.is_foreach() ? operand.position : -1;
  }

  uint64_t sequence = 0;
  OpContext context;
  // With None for each tensor, and the length for each list of tensors.
  PoolVector<c10::IValue> arguments;
  PoolVector<Operand> inputs;  // Every real tensor argument, in order.
  PoolVector<Operand> outputs;
  Census constants;  // Its non-finite scalar arguments.
  int64_t written_bytes = 0;
  Role check;  // For a check: the damage that a dirty input would be.
  bool rewritten = false;  // A check of weights that no op was seen to write.
  bool promoted = false;
  bool random = false;
  bool scan_all = false;     // Each output is to be measured.
  bool sampled = false;      // Its magnitudes go into the history.
  bool scales_loss = false;  // It ran inside GradScaler.scale().
  bool seeds_backward = false;
  // It is part of an update that cannot go wrong, so what it overwrites is
  // lost.
  bool needs_no_copies = false;
  bool sends = false;          // It hands its inputs to another process.
  bool partly_traced = false;  // Some argument could not be kept.
  // Some operand is only the values of a sparse tensor. It is partly traced.
  bool has_sparse = false;
  bool gives_sparse = false;  // That is an output.
  // It is on the tape only in case it asserts. None of its tensors is followed.
  bool guard_only = false;
  uint8_t pin_depth = 0;
  at::Tensor generator_state;
  // The few rows that it writes in its first argument, if that is large.
  std::shared_ptr<const Selection> written_rows;
  std::string error;
  // If it stands for compiled kernels whose result their graph's ops do not
  // give.
  std::unique_ptr<const pb::CompiledGraph> compiled_graph;
  // Autocast's state, if the op raised.
  bool autocast_enabled = false;
  // The ops that can recompute what this one overwrote.
  PoolVector<Shared<Op>> pins;
  std::vector<IndexGuard> guards;
  // Ready once the stream has reached the op's kernels, and once they have
  // ended. Only if they might assert.
  std::unique_ptr<PendingScan> started;
  std::unique_ptr<PendingScan> finished;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_TAPE_TAPE_H_
