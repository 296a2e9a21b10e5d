// A step that fills the card in bf16 takes twice that in fp32. So the tensors
// that no op needs for a while are put on a shelf, which moves those that are
// needed last to the host when the device runs short.
#ifndef NANHOUND_REPLAY_SHELF_H_
#define NANHOUND_REPLAY_SHELF_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

namespace nanhound::replay {

// Ops are counted as in the slice, which may be run many times. Methods throw
// if memory runs out. Not thread-safe.
class Shelf {
 public:
  // The shelf forgets it when its last owner does.
  class Item {
   public:
    // On the device that it came from. Undefined if it was dropped.
    at::Tensor Get() const;
    bool dropped() const { return !tensor_.defined(); }

   private:
    friend class Shelf;

    at::Tensor tensor_;
    c10::Device home_ = at::kCPU;
    int use_ = 0;
    bool may_drop_ = false;
    bool moved_ = false;
  };
  using Handle = std::shared_ptr<const Item>;

  // `spare_bytes` says what is free on `device`. If it is empty, nothing is
  // ever moved.
  Shelf(int ops, c10::Device device, std::function<int64_t()> spare_bytes)
      : ops_(ops), device_(device), spare_bytes_(std::move(spare_bytes)) {}

  // Op `use` is the next to need it, in this run or the one after. No one may
  // write it meanwhile. With `may_drop`, the caller can make it again.
  Handle Put(at::Tensor tensor, int use, bool may_drop = false);
  // Before op `now`: frees the device until it has `bytes` to spare, if it can.
  void MakeRoom(int now, int64_t bytes);

  bool has_limit() const { return spare_bytes_ != nullptr; }
  int64_t spare_bytes() const {
    return has_limit() ? spare_bytes_() : INT64_MAX;
  }
  // The most that has been on the host at once.
  int64_t most_moved_bytes() const { return most_moved_bytes_; }

 private:
  const int ops_;
  const c10::Device device_;
  const std::function<int64_t()> spare_bytes_;
  std::vector<std::weak_ptr<Item>> items_;
  size_t tidy_at_ = 0;
  int64_t most_moved_bytes_ = 0;
};

}  // namespace nanhound::replay

#endif  // NANHOUND_REPLAY_SHELF_H_
