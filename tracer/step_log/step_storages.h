// A step can be run again from the storages that it read and no logged op made:
// its weights, buffers and batch. This table numbers every storage of a step,
// and keeps those inputs as they were, within a budget. Not thread-safe.
#ifndef NANHOUND_TRACER_STEP_LOG_STEP_STORAGES_H_
#define NANHOUND_TRACER_STEP_LOG_STEP_STORAGES_H_

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "tracer/base/device.h"
#include "tracer/base/quick_hash.h"
#include "tracer/record/scanners.h"
#include "tracer/tape/borrowed_memory.h"
#include "tracer/tape/selection.h"
#include "tracer/tape/tape.h"
#include "tracer/tape/tensor_facts.h"

namespace nanhound {

using StorageId = uint32_t;
inline constexpr uint32_t kNone = ~uint32_t{0};

// What is kept of a storage that no logged op made.
struct StepInput {
  // Elements that an op was about to overwrite.
  struct Overwritten {
    std::shared_ptr<const Selection> where;
    at::Tensor elements;
  };

  // At most one is set. With none, the input is lost.
  c10::Storage held;
  c10::Storage copy;
  std::optional<BorrowedMemory> borrowed;

  std::vector<Overwritten> overwritten;  // Oldest first.
  int64_t copied_bytes = 0;
  // Until an op reads it, what is overwritten is of no use.
  bool read = false;
  Extent written_hull;  // Of the writes until then, like `written_bytes`.
  int64_t written_bytes = 0;
  // It is only written or added to, so zeros can stand in if it is lost.
  bool only_a_target = false;
  // A small buffer that this step has overwritten, or that the last one did.
  bool is_statistic = false;
  bool may_be_statistic = false;
  // If it was allocated and then read, with no op to write it in between: the
  // sequence number of that read. See NextSequenceNumber().
  uint64_t read_at = 0;
};

struct LoggedStorage {
  // The program's storage, while it lives and its contents are the log's.
  c10::Storage Live() const {
    return detached ? c10::Storage() : c10::Storage(owner.lock());
  }

  // It also stops the storage's address from being used for another. It may be
  // null once that is dead.
  c10::weak_intrusive_ptr<c10::StorageImpl> owner;
  std::unique_ptr<StepInput> input;  // Null if logged ops make all of it.
  const void* address = nullptr;     // Of the owner's memory.
  int64_t begin = 0;  // In the owner, if only a part of that was copied.
  int64_t bytes = 0;
  uint32_t allocation = kNone;   // See StepLog::allocation().
  uint32_t last_writer = kNone;  // An entry of the log.
  c10::Device device = c10::kCPU;
  c10::ScalarType dtype = at::kByte;  // Of the last write.
  bool unwritten = false;   // It was allocated, and no op has touched it.
  bool from_float = false;  // It holds integers that were cast from floats.
  bool detached = false;
  bool overwritten = false;  // It is older than the log, and was first met so.
};

class StepStorages {
 public:
  // What the table needs to know of the process.
  class Host {
   public:
    virtual ~Host() = default;
    // How many bytes the table may keep alive there. Asked once per device.
    virtual int64_t BudgetOn(c10::Device device) = 0;
    virtual Role RoleOf(const c10::Storage& storage, const Extent& extent) = 0;
    // An op reads GPU memory that no op has written, as an extension's result.
    virtual void NoteFilledOutside(c10::Device /*gpu*/) {}
    // Of a storage that owns its memory. See Session::LetGo().
    virtual bool MustNotHold(const c10::Storage& /*storage*/) { return false; }
  };

  // Where a tensor lies. Its offset differs from the tensor's if only a part of
  // the storage was copied.
  struct Place {
    StorageId storage = kNone;
    int64_t offset = 0;
  };

  // The pointees must outlive it.
  StepStorages(Host* host, Scanners* scanners)
      : host_(host), scanners_(scanners) {}

  // All tensors are plain and have elements. The methods throw only if the
  // host's memory runs out.

  // An op is about to write the tensor: all of it, or only `rows`. The copies
  // are queued by the next SubmitCopies().
  void BeforeWrite(const at::Tensor& tensor, bool reads, bool accumulates,
                   std::shared_ptr<const Selection> rows);
  void SubmitCopies();
  // An op has run, and has read the tensor as its argument `slot`. Nothing if
  // the tensor is too large to copy and may be gone at any time.
  std::optional<Place> Read(const at::Tensor& tensor, const OpInfo* op,
                            size_t slot) {
    const StorageId id = Find(StorageOf(tensor));
    if (id == kNone || storages_[id].unwritten) [[unlikely]]
      return ReadFirst(tensor, id, op, slot);
    if (StepInput* input = storages_[id].input.get()) {
      input->read = true;
    } else {
      NoteUse(id);
    }
    return Place{id, tensor.storage_offset()};
  }
  StorageId Written(const at::Tensor& tensor);
  // For a result, which may lie in a storage that is known already.
  StorageId Made(const at::Tensor& tensor);
  void Allocated(const at::Tensor& tensor, uint32_t allocation, bool has_data);
  // Its memory is changing with no logged op, so it counts as new from now on.
  void Detach(const c10::Storage& storage);
  // The same, but it has changed already, so an input that it held is lost.
  void Forget(const c10::Storage& storage);

  StorageId Find(const c10::Storage& storage) const {
    const auto found = ids_.find(storage.unsafeGetStorageImpl());
    return found == ids_.end() ? kNone : found->second;
  }
  size_t size() const { return storages_.size(); }
  LoggedStorage& operator[](StorageId id) { return storages_[id]; }
  const LoggedStorage& operator[](StorageId id) const { return storages_[id]; }

  // The input as the step first read it; empty if it is lost. Unless
  // `writable`, that may be the program's own storage. It throws if memory runs
  // out.
  c10::Storage Restore(StorageId id, bool writable) const;

  // For the log of a CUDA graph, whose ops run later, and many times. From now
  // on it holds and copies no input, except from KeepInputs() until LoseAll().
  void OnlyRefer() { only_refers_ = true; }
  // Just before the ops run.
  void KeepInputs();

  int64_t BudgetOn(c10::Device device) {
    int64_t& budget = budgets_[SlotOf(device)];
    if (budget == 0) budget = std::max<int64_t>(host_->BudgetOn(device), 1);
    return budget;
  }
  // Call it after each op. It keeps the table within its budget.
  void Tidy() {
    // A look at every input must cost far less than the ops since the last did.
    if (held_since_shrink_ > 0.25 ||
        ++ops_since_shrink_ >= kLeastOpsBetweenShrinks + 8 * inputs_.size()) {
      Shrink(1);
    }
  }
  // Loses inputs, oldest first, until it keeps alive no more than this share of
  // the budget. True if that freed any memory.
  bool Shrink(double share);
  // Also those that the program still holds.
  void LoseAll();
  void Clear();

 private:
  static constexpr size_t kLeastOpsBetweenShrinks = 256;
  // A storage dies soon after its last use, if it is going to.
  static constexpr size_t kUsesUntilLikelyDead = 8;

  // A statistic of the last step, and the memory that its copy had.
  struct Statistic {
    c10::weak_intrusive_ptr<c10::StorageImpl> owner;
    c10::Storage copy;
  };

  bool CannotHold(const c10::Storage& storage) const;
  StorageId Add(const c10::Storage& storage);
  // As Add(), and Find() gives the number from then on.
  StorageId AddFindable(const c10::Storage& storage) {
    return ids_[storage.unsafeGetStorageImpl()] = Add(storage);
  }
  StepInput& MakeInput(StorageId id);
  void NoteUse(StorageId id);
  std::optional<Place> ReadFirst(const at::Tensor& tensor, StorageId id,
                                 const OpInfo* op, size_t slot);
  void CopyStatistics();
  void Keep(StorageId id, const c10::Storage& storage);
  std::optional<Place> ReadBorrowed(const at::Tensor& tensor, StorageId known,
                                    const OpInfo* op, size_t slot);
  bool Charge(LoggedStorage& logged, int64_t bytes);
  void CopyWhole(LoggedStorage& logged, const c10::Storage& storage);
  // It allocates the copy, unless the input has one.
  bool QueueCopy(LoggedStorage& logged, const c10::Storage& storage,
                 const Extent& extent);
  void Lose(LoggedStorage& logged);

  Host* const host_;
  Scanners* const scanners_;
  std::vector<LoggedStorage> storages_;
  absl::flat_hash_map<const c10::StorageImpl*, StorageId, AddressHash> ids_;
  std::vector<StorageId> inputs_;
  // Freeing hundreds at each step would slow the program's own allocations.
  std::vector<std::unique_ptr<StepInput>> spare_inputs_;
  std::array<StorageId, kUsesUntilLikelyDead> recent_ = {};
  size_t uses_ = 0;
  double held_since_shrink_ = 0;  // In budgets.
  size_t ops_since_shrink_ = 0;
  std::array<int64_t, kDeviceSlots> budgets_ = {};
  std::array<int64_t, kDeviceSlots> copied_bytes_ = {};
  std::vector<Statistic> statistics_;  // In the order they were written.
  std::vector<CopyItem> copies_;
  c10::Device device_of_copies_ = c10::kCPU;
  bool only_refers_ = false;
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_STEP_LOG_STEP_STORAGES_H_
