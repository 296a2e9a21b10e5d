#include "tracer/base/pool.h"

#include <sys/mman.h>

#include <cstdint>
#include <new>

#include "absl/base/config.h"

namespace nanhound {
namespace {

// One huge page. A chunk is aligned to its size, and starts with its Pool*.
constexpr size_t kChunkBytes = 2 << 20;

#ifdef ABSL_HAVE_ADDRESS_SANITIZER
constexpr bool kLeaveToMalloc = true;  // So that each block is watched.
#else
constexpr bool kLeaveToMalloc = false;
#endif

thread_local Pool* current_pool = nullptr;

size_t Alignments(size_t bytes) {
  return bytes == 0 ? 1 : (bytes + Pool::kAlignment - 1) / Pool::kAlignment;
}

Pool* OwnerOf(void* block) {
  const size_t offset = reinterpret_cast<uintptr_t>(block) % kChunkBytes;
  return *reinterpret_cast<Pool**>(static_cast<char*>(block) - offset);
}

}  // namespace

Pool::Scope::Scope(Pool* pool) : outer_(std::exchange(current_pool, pool)) {}
Pool::Scope::~Scope() { current_pool = outer_; }

Pool::~Pool() {
  for (void* chunk : chunks_) {
    ::operator delete (chunk, std::align_val_t{kChunkBytes});
  }
}

void* Pool::Allocate(size_t bytes) {
  const size_t size = Alignments(bytes);
  if (kLeaveToMalloc || size > kSizes) return ::operator new(bytes);
  Pool& pool = *current_pool;
  if (FreeBlock* block = pool.free_[size]) {
    pool.free_[size] = block->next;
    if (block->next != nullptr) Prefetch(block->next, bytes);
    return block;
  }
  if (pool.unused_bytes_ < size * kAlignment) pool.Grow();
  pool.unused_bytes_ -= size * kAlignment;
  return std::exchange(pool.unused_, pool.unused_ + size * kAlignment);
}

void Pool::Free(void* block, size_t bytes) {
  const size_t size = Alignments(bytes);
  if (kLeaveToMalloc || size > kSizes) return ::operator delete(block);
  FreeBlock*& first = OwnerOf(block)->free_[size];
  first = new (block) FreeBlock{first};
}

void Pool::Grow() {
  chunks_.reserve(chunks_.size() + 1);
  void* chunk = ::operator new (kChunkBytes, std::align_val_t{kChunkBytes});
  chunks_.push_back(chunk);
  madvise(chunk, kChunkBytes, MADV_HUGEPAGE);  // Only a wish.
  new (chunk) Pool*(this);
  unused_ = static_cast<char*>(chunk) + kAlignment;
  unused_bytes_ = kChunkBytes - kAlignment;
}

}  // namespace nanhound
