#include <algorithm>
#include <utility>

#include "kernels/cuda_batch.h"
#include "kernels/cuda_device.h"
#include "kernels/cuda_params.h"
#include "kernels/cuda_slots.h"
#include "kernels/layout.h"
#include "kernels/scanner.h"

namespace nanhound {
namespace cuda {
namespace {

static_assert(KeptIndices::kCapacity == kMaxKeptIndices);
static_assert(RowsItem::kAlignment == kVectorBytes);

// Work of one or more launches on a stream. Its slots go back to the pool as
// soon as the answer has been read from them.
template <typename Answer>
class PendingLaunches : public Pending<Answer> {
 public:
  PendingLaunches(Device& device, CUstream stream)
      : device_(device), stream_(stream) {}

  // Calls `launch` with a slot, which it keeps if that succeeds.
  template <typename Launch>
  absl::Status Add(SlotPool& pool, const Launch& launch) {
    absl::StatusOr<SlotPool::Lease> lease = pool.Acquire();
    if (!lease.ok()) return lease.status();
    absl::Status status = launch(lease->slot());
    if (status.ok()) {
      leases_.push_back(*std::move(lease));
    } else {
      lease->Cancel();
    }
    return status;
  }

  bool Ready() final {
    if (leases_.empty()) return true;
    for (const SlotPool::Lease& lease : leases_) {
      if (!lease.Ready()) return false;
    }
    answer_ = Read(leases_);
    leases_.clear();
    return true;
  }

  absl::Status Wait(absl::Duration patience) final {
    return device_.Wait([this] { return Ready(); }, stream_, patience);
  }

  const Answer& answer() final { return answer_; }

 private:
  virtual Answer Read(absl::Span<const SlotPool::Lease> leases) = 0;

  Device& device_;
  CUstream stream_;
  absl::InlinedVector<SlotPool::Lease, 2> leases_;
  Answer answer_;
};

class PendingCensuses final : public PendingLaunches<std::vector<Census>> {
 public:
  using PendingLaunches::PendingLaunches;

  void Reserve(size_t items) { items_.reserve(items); }

  // The next census is tally `index` of launch number `launch`.
  void Expect(const CensusRule& rule, int launch, int index) {
    items_.push_back({rule, launch, index});
  }

 private:
  struct Item {
    CensusRule rule;
    int launch;
    int index;
  };

  std::vector<Census> Read(absl::Span<const SlotPool::Lease> leases) override {
    std::vector<Census> censuses;
    censuses.reserve(items_.size());
    for (const Item& item : items_) {
      const Mailbox& mailbox = *leases[item.launch].slot().mailbox;
      censuses.push_back(item.rule.Apply(mailbox.tallies[item.index]));
    }
    return censuses;
  }

  absl::InlinedVector<Item, 4> items_;
};

class PendingVerdict final : public PendingLaunches<std::optional<BadIndex>> {
 public:
  PendingVerdict(Device& device, CUstream stream, IndexKeeper& keeper,
                 IndexKeeper::Parcel parcel)
      : PendingLaunches(device, stream),
        keeper_(keeper),
        parcel_(std::move(parcel)) {}

 private:
  std::optional<BadIndex> Read(
      absl::Span<const SlotPool::Lease> leases) override {
    const IndexVerdict& verdict = leases.front().slot().mailbox->verdict;
    if (!verdict.found) return std::nullopt;
    BadIndex bad = {.value = verdict.value, .position = verdict.position};
    if (verdict.kept) {
      keeper_.Collect();
      bad.indices = std::move(*parcel_);
    }
    return bad;
  }

  IndexKeeper& keeper_;
  IndexKeeper::Parcel parcel_;
};

// A misaligned load would trap, and destroy the context.
absl::Status RequireAligned(const void* data, size_t element_bytes) {
  return reinterpret_cast<uintptr_t>(data) % element_bytes == 0
             ? absl::OkStatus()
             : absl::InvalidArgumentError("the data is not aligned");
}

IndexParams Describe(const IndexItem& item, const IndexLayout& layout) {
  IndexParams params = {.data = item.data,
                        .count = static_cast<uint64_t>(layout.count),
                        .low = item.low,
                        .high = item.high,
                        .ignored = item.ignored.value_or(0),
                        .has_ignored = item.ignored.has_value(),
                        .is_int64 = item.is_int64};
  for (const Dim& dim : layout.dims) {
    params.dims[params.rank++] = {static_cast<uint64_t>(dim.size),
                                  static_cast<uint64_t>(dim.stride)};
  }
  return params;
}

class CudaScanner final : public Scanner {
 public:
  explicit CudaScanner(std::unique_ptr<Device> device)
      : device_(std::move(device)), slots_(*device_) {}

  absl::Status Prepare() {
    const std::pair<Kernel, uint32_t*> kernels[] = {
        {kFewScans, &scan_blocks_},  {kManyScans, &scan_blocks_},
        {kFewCopies, &copy_blocks_}, {kManyCopies, &copy_blocks_},
        {kRowCopy, &copy_blocks_},   {kIndexCheck, &index_blocks_}};
    for (const auto& [kernel, blocks] : kernels) {
      const absl::StatusOr<uint32_t> resident = device_->ResidentBlocks(kernel);
      if (!resident.ok()) return resident.status();
      *blocks = std::min(*blocks, *resident);
    }
    if (absl::Status status = slots_.Grow(); !status.ok()) return status;
    return keeper_.Allocate(*device_);
  }

  absl::StatusOr<std::unique_ptr<PendingScan>> Scan(
      absl::Span<const ScanItem> items, Stream opaque_stream) override {
    auto* stream = static_cast<CUstream>(opaque_stream);
    auto pending = std::make_unique<PendingCensuses>(*device_, stream);
    pending->Reserve(items.size());
    ScanBatch batch;
    int launches = 0;
    const auto launch = [&] {
      ++launches;
      return pending->Add(slots_, [&](Slot slot) {
        return batch.Launch(*device_, scan_blocks_, slot, stream);
      });
    };
    for (const ScanItem& item : items) {
      const absl::StatusOr<ScanLayout> layout = LayOut(item);
      if (!layout.ok()) return layout.status();
      if (absl::Status status =
              RequireAligned(item.data, ElementBytes(item.format));
          !status.ok()) {
        return status;
      }
      if (!batch.HasRoomFor(*layout)) {
        if (absl::Status status = launch(); !status.ok()) return status;
      }
      pending->Expect(layout->rule, launches, batch.size());
      batch.Add(*layout);
    }
    if (items.empty()) batch.Add(ScanLayout());
    if (absl::Status status = launch(); !status.ok()) return status;
    return pending;
  }

  absl::Status Copy(absl::Span<const CopyItem> items,
                    Stream opaque_stream) override {
    auto* stream = static_cast<CUstream>(opaque_stream);
    CopyBatch batch;
    for (const CopyItem& item : items) {
      batch.Add(item);
      if (!batch.full()) continue;
      absl::Status status = batch.Launch(*device_, copy_blocks_, stream);
      if (!status.ok()) return status;
    }
    return batch.Launch(*device_, copy_blocks_, stream);
  }

  absl::Status CopyRows(const RowsItem& item, Stream stream) override {
    const uint64_t row_vectors = item.row_bytes / kVectorBytes;
    GatherParams params = {item.to, item.from, item.rows, row_vectors,
                           item.count * row_vectors};
    if (params.vectors == 0) return absl::OkStatus();
    const uint32_t blocks = std::min<uint64_t>(
        (params.vectors + kTileVectors - 1) / kTileVectors, copy_blocks_);
    return device_->Launch(kRowCopy, blocks, &params,
                           static_cast<CUstream>(stream));
  }

  absl::StatusOr<std::unique_ptr<PendingIndexCheck>> CheckIndices(
      const IndexItem& item, Stream opaque_stream) override {
    auto* stream = static_cast<CUstream>(opaque_stream);
    const absl::StatusOr<IndexLayout> layout = LayOut(item);
    if (!layout.ok()) return layout.status();
    if (absl::Status status = RequireAligned(item.data, item.is_int64 ? 8 : 4);
        !status.ok()) {
      return status;
    }
    IndexParams params = Describe(item, *layout);
    auto pending = std::make_unique<PendingVerdict>(*device_, stream, keeper_,
                                                    keeper_.Enrol(params));
    const uint32_t blocks = std::clamp<uint64_t>(
        (params.count + kThreads - 1) / kThreads, 1, index_blocks_);
    const absl::Status status = pending->Add(slots_, [&](Slot slot) {
      params.slot = slot;
      return device_->Launch(kIndexCheck, blocks, &params, stream);
    });
    if (!status.ok()) return status;
    return pending;
  }

 private:
  std::unique_ptr<Device> device_;
  SlotPool slots_;
  IndexKeeper keeper_;
  // How many blocks of each kind of kernel the device runs at once.
  uint32_t scan_blocks_ = UINT32_MAX;
  uint32_t copy_blocks_ = UINT32_MAX;
  uint32_t index_blocks_ = UINT32_MAX;
};

}  // namespace
}  // namespace cuda

absl::StatusOr<std::unique_ptr<Scanner>> MakeCudaScanner(int device) {
  absl::StatusOr<std::unique_ptr<cuda::Device>> opened =
      cuda::Device::Open(device);
  if (!opened.ok()) return opened.status();
  auto scanner = std::make_unique<cuda::CudaScanner>(*std::move(opened));
  if (absl::Status status = scanner->Prepare(); !status.ok()) return status;
  return scanner;
}

}  // namespace nanhound
