#include "tracer/tape/borrowed_memory.h"

#include <c10/util/UniqueVoidPtr.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "absl/hash/hash.h"
#include "absl/strings/string_view.h"

namespace nanhound {
namespace {

constexpr int64_t kLargestCopy = 16 << 20;
// Of a table of which an op reads only some rows.
constexpr int64_t kLargestTableCopy = 64 << 10;
constexpr size_t kSamples = 32;
constexpr size_t kSampleBytes = 32;

uint64_t Fingerprint(const c10::Storage& storage) {
  const absl::string_view bytes(static_cast<const char*>(storage.data()),
                                storage.nbytes());
  const size_t step = std::max(bytes.size() / kSamples, kSampleBytes);
  uint64_t hash = absl::HashOf(storage.data(), bytes.size());
  for (size_t at = 0; at < bytes.size(); at += step) {
    hash = absl::HashOf(hash, bytes.substr(at, kSampleBytes));
  }
  return hash;
}

// Closing a NumPy memmap unmaps it under its tensors. MS_ASYNC writes nothing.
bool IsMapped(const c10::Storage& storage) {
  const auto begin = reinterpret_cast<uintptr_t>(storage.data());
  const uintptr_t lead = begin % getpagesize();
  return msync(reinterpret_cast<void*>(begin - lead), lead + storage.nbytes(),
               MS_ASYNC) == 0;
}

}  // namespace

bool BorrowedMemory::CanReferTo(const c10::Storage& storage) {
  const c10::DeleterFnPtr deleter = storage.data_ptr().get_deleter();
  return storage.device().is_cpu() && deleter != nullptr &&
         deleter != &c10::detail::deleteNothing;
}

int64_t BorrowedMemory::MostToCopy(const c10::Storage& storage, bool is_weight,
                                   const OpInfo* op, size_t slot) {
  if (!CanReferTo(storage)) return kLargestCopy;
  // A model's weights are read at every step, and last as long as the model.
  if (is_weight) return 0;
  const bool reads_rows =
      op != nullptr && op->indexed_rows() && slot == op->indexed_rows()->table;
  return reads_rows ? kLargestTableCopy : kLargestCopy;
}

BorrowedMemory::BorrowedMemory(const c10::Storage& storage)
    : storage_(storage.getWeakStorageImpl()),
      fingerprint_(Fingerprint(storage)) {}

c10::Storage BorrowedMemory::IfUnchanged() const {
  c10::Storage storage(storage_.lock());
  const bool same =
      storage && IsMapped(storage) && Fingerprint(storage) == fingerprint_;
  return same ? std::move(storage) : c10::Storage();
}

void BorrowedMemory::AcceptChange(const c10::Storage& storage) {
  fingerprint_ = Fingerprint(storage);
}

}  // namespace nanhound
