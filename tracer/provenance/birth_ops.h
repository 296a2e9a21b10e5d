// Whether a birth does damage is known only much later, when the window has
// moved on. So the ops around each birth are held here for as long as it lives,
// to make its slice from. Their tensors count against the window's budget.
#ifndef NANHOUND_TRACER_PROVENANCE_BIRTH_OPS_H_
#define NANHOUND_TRACER_PROVENANCE_BIRTH_OPS_H_

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "tracer/provenance/birth_kind.h"
#include "tracer/tape/tape.h"

namespace nanhound {

// One output of one op.
struct OutputRef {
  const Operand& operand() const { return op->outputs[output]; }

  Shared<Op> op;
  size_t output = 0;
};

// The ops around one birth. When memory is short, their operands lose their
// `version`, and with it their data, wherever a slice could compute that again.
struct BirthOps {
  std::shared_ptr<Birth> birth;
  uint64_t site = 0;
  uint64_t review = 0;  // How many reviews came before it.
  // It has yet to prove harmless, so it holds enough for a slice of a few
  // samples, which reaches much further than one of the whole batch.
  bool suspect = false;
  Shared<Op> origin;
  std::vector<Shared<Op>> ancestors;   // The latest first.
  std::vector<OutputRef> descendants;  // The first ones, in order.
  int64_t descendant_bytes = 0;
  size_t descendants_dropped = 0;  // How many have lost the chain's values.
  std::optional<BirthKind> kind;   // Set before the origin loses its result.
  // The first place where a finite result may have been changed by it.
  Chain vanished_chain;
  OutputRef vanished_at;
};

// Diagnose(), or its answer from when the origin's result was still held.
BirthKind KindOf(const Birth& birth);

// Holds a bounded number of BirthOps. Guarded by the Tracer's lock.
class BirthOpsStore {
 public:
  // Called for a birth that has done no damage and is not expected to.
  using OnHarmless = std::function<void(const BirthOps&)>;

  BirthOpsStore(int64_t slice_bytes, OnHarmless on_harmless)
      : slice_bytes_(slice_bytes), on_harmless_(std::move(on_harmless)) {}

  // Sets whether the new birth is habitual, and keeps its op and ancestors.
  void Open(const std::shared_ptr<Birth>& birth, const Shared<Op>& origin);
  void AddDescendant(const Birth& birth, const OutputRef& descendant);

  // Tensors as large as the window leave it at once, and the next op's birth
  // would find no ancestors. So such an op is kept for a few ops more, without
  // the large tensors that the program has let go of.
  void KeepIfLarge(const Shared<Op>& evicted);
  void NoteSettled(const Op& op) {
    latest_ = op.sequence;
    if (!large_.empty()) ForgetOldLargeOps();
  }

  // Lets go of the births that are not `live`.
  void Review(const absl::flat_hash_set<const Birth*>& live);
  // Gives up what is least likely to be missed. False if it holds nothing.
  bool ReleaseSome();

  bool empty() const { return held_.empty(); }

 private:
  int64_t RoomOf(const BirthOps& ops) const;
  int64_t CostOfAncestor(const BirthOps& ops, const Op& ancestor) const;
  int64_t CostOfDescendant(const BirthOps& ops, const OutputRef& ref) const;
  void FindAncestors(BirthOps& ops) const;
  void Trim(BirthOps& ops) const;
  void ForgetOldLargeOps();
  size_t LeastSuspect() const;
  bool DropRecomputable();
  bool ShortenLongest();
  void Release(size_t index);
  void NoteHarmless(BirthOps& ops);

  const int64_t slice_bytes_;
  const OnHarmless on_harmless_;
  std::vector<std::shared_ptr<BirthOps>> held_;  // Oldest first.
  std::deque<Shared<Op>> large_;                 // Oldest first.
  // With whether it is their infinities that were harmless, or their NaNs.
  absl::flat_hash_set<std::pair<uint64_t, bool>> harmless_sites_;
  uint64_t reviews_ = 0;
  uint64_t latest_ = 0;  // The sequence number of the last op to settle.
};

// Calls `visit` with each computed value that a read of `value` sees.
template <typename Visit>
void ForEachWrite(const Value& value, Visit&& visit) {
  if (value.entry == ValueSource::kComputed) visit(value);
  for (const auto& source : value.sources) {
    if (source->entry == ValueSource::kComputed) visit(*source);
  }
}

}  // namespace nanhound

#endif  // NANHOUND_TRACER_PROVENANCE_BIRTH_OPS_H_
