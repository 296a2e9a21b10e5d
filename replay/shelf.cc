#include "replay/shelf.h"

#include <ATen/ops/empty_like.h>

#include <algorithm>
#include <utility>

#include "absl/algorithm/container.h"

namespace nanhound::replay {

at::Tensor Shelf::Item::Get() const {
  return moved_ ? tensor_.to(home_) : tensor_;
}

Shelf::Handle Shelf::Put(at::Tensor tensor, int use, bool may_drop) {
  auto item = std::make_shared<Item>();
  item->home_ = tensor.device();
  item->tensor_ = std::move(tensor);
  item->use_ = use;
  item->may_drop_ = may_drop;
  if (!has_limit() || item->home_.type() != device_.type()) return item;
  if (items_.size() >= tidy_at_) {
    std::erase_if(items_, [](const auto& known) { return known.expired(); });
    tidy_at_ = 2 * items_.size() + 1;
  }
  items_.push_back(item);
  return item;
}

void Shelf::MakeRoom(int now, int64_t bytes) {
  int64_t lacking = bytes - spare_bytes();
  if (lacking <= 0) return;
  std::vector<std::shared_ptr<Item>> on_device;
  int64_t moved_bytes = 0;
  for (const std::weak_ptr<Item>& known : items_) {
    const std::shared_ptr<Item> item = known.lock();
    if (!item || item->dropped()) continue;
    if (item->moved_) {
      moved_bytes += static_cast<int64_t>(item->tensor_.nbytes());
    } else if (item->use_ != now) {
      on_device.push_back(item);
    }
  }
  // Reading a tensor again is one transfer, and moving it is two.
  const auto priority = [&](const std::shared_ptr<Item>& item) {
    return (item->use_ - now + ops_) % ops_ * (item->may_drop_ ? 2 : 1);
  };
  absl::c_sort(on_device, [&](const auto& a, const auto& b) {
    return priority(a) > priority(b);
  });
  for (const std::shared_ptr<Item>& item : on_device) {
    if (lacking <= 0) break;
    const auto size = static_cast<int64_t>(item->tensor_.nbytes());
    lacking -= size;
    if (item->may_drop_) {
      item->tensor_.reset();
      continue;
    }
    // All cores fault the new pages in, which is ten times as fast as the copy
    // would do it.
    item->tensor_ = at::empty_like(item->tensor_, at::device(at::kCPU))
                        .zero_()
                        .copy_(item->tensor_);
    item->moved_ = true;
    moved_bytes += size;
  }
  most_moved_bytes_ = std::max(most_moved_bytes_, moved_bytes);
}

}  // namespace nanhound::replay
