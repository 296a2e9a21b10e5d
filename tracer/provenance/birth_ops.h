#ifndef NANHOUND_TRACER_PROVENANCE_BIRTH_OPS_H_
#define NANHOUND_TRACER_PROVENANCE_BIRTH_OPS_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "tracer/tape/tape.h"

namespace nanhound {

// One output of one op.
struct OutputRef {
  const Operand& operand() const { return op->outputs[output]; }

  Shared<Op> op;
  size_t output = 0;
};

// The ops around a birth, held beyond the window in case it does damage.
struct BirthOps {
  std::shared_ptr<Birth> birth;
  uint64_t site = 0;
  uint64_t review = 0;  // How many reviews came before it.
  Shared<Op> origin;
  std::vector<Shared<Op>> ancestors;
  std::vector<OutputRef> descendants;  // The first few, in order.
  int64_t descendant_bytes = 0;
  // The first place where a finite result may have been changed by it.
  Chain vanished_chain;
  OutputRef vanished_at;
};

// Holds a bounded number of BirthOps. Guarded by the Tracer's lock.
class BirthOpsStore {
 public:
  // Called as the locker lets go of a birth that did no damage.
  using OnHarmless = std::function<void(const BirthOps&)>;

  // A birth holds about `slice_bytes` before it, and as much after it.
  BirthOpsStore(int64_t slice_bytes, OnHarmless on_harmless)
      : slice_bytes_(slice_bytes), on_harmless_(std::move(on_harmless)) {}

  // Sets whether the new birth is habitual, and keeps its op and ancestors.
  void Open(const std::shared_ptr<Birth>& birth, const Shared<Op>& origin);
  void AddDescendant(const Birth& birth, const OutputRef& descendant);

  // Lets go of the births that are not `live`.
  void Review(const absl::flat_hash_set<const Birth*>& live);
  // Lets go of the one least likely to matter. False if there is none.
  bool ReleaseOne();

  bool empty() const { return held_.empty(); }

 private:
  void Release(size_t index);
  void NoteHarmless(BirthOps& evidence);

  const int64_t slice_bytes_;
  const OnHarmless on_harmless_;
  std::vector<std::shared_ptr<BirthOps>> held_;  // Oldest first.
  absl::flat_hash_set<uint64_t> harmless_sites_;
  uint64_t reviews_ = 0;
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
