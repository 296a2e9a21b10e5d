// Memory and pointers for the tape's records, of which each op makes a dozen.
// malloc would scatter them among the program's own objects, and atomic counts
// would make the processor sit out each cache miss.
#ifndef NANHOUND_TRACER_BASE_POOL_H_
#define NANHOUND_TRACER_BASE_POOL_H_

#include <array>
#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

namespace nanhound {

// Hands out the block of that size that was freed last. It must outlive its
// blocks, and keeps its memory until then. Not thread-safe.
class Pool {
 public:
  // Makes a pool the one that the calling thread allocates from.
  class Scope {
   public:
    explicit Scope(Pool* pool);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    Pool* outer_;
  };

  static constexpr size_t kAlignment = 16;

  Pool() = default;
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool();

  // Requires a Scope. Throws std::bad_alloc, as `new` does.
  static void* Allocate(size_t bytes);
  // Needs none: a block goes back to the pool that it came from.
  static void Free(void* block, size_t bytes);

 private:
  struct FreeBlock {
    FreeBlock* next;
  };
  static constexpr size_t kSizes = 64;

  void Grow();

  std::array<FreeBlock*, kSizes + 1> free_ = {};  // By size, in alignments.
  std::vector<void*> chunks_;
  char* unused_ = nullptr;  // The rest of the last chunk.
  size_t unused_bytes_ = 0;
};

template <typename T>
struct PoolAllocator {
  using value_type = T;

  PoolAllocator() = default;
  template <typename Other>
  PoolAllocator(const PoolAllocator<Other>&) {}  // NOLINT: containers convert.

  T* allocate(size_t count) {
    static_assert(alignof(T) <= Pool::kAlignment);
    return static_cast<T*>(Pool::Allocate(count * sizeof(T)));
  }
  void deallocate(T* items, size_t count) {
    Pool::Free(items, count * sizeof(T));
  }
  bool operator==(const PoolAllocator&) const = default;
};

template <typename T>
using PoolVector = std::vector<T, PoolAllocator<T>>;

// libstdc++'s shared_ptr and weak_ptr with plain counts. Copying or dropping
// one needs the same lock as the pool; moving one does not.
template <typename T>
using Shared = std::__shared_ptr<T, __gnu_cxx::_S_single>;
template <typename T>
using Weak = std::__weak_ptr<T, __gnu_cxx::_S_single>;

template <typename T, typename... Arguments>
Shared<T> MakeShared(Arguments&&... arguments) {
  return std::__allocate_shared<T, __gnu_cxx::_S_single>(
      PoolAllocator<T>(), std::forward<Arguments>(arguments)...);
}

// Starts to bring memory into the cache, to be written. Any address will do.
inline void Prefetch(const void* begin, size_t bytes) {
  constexpr size_t kLine = 64;
  const char* first = static_cast<const char*>(begin);
  for (size_t at = 0; at < bytes; at += kLine)
    __builtin_prefetch(first + at, 1);
  if (bytes > 0) __builtin_prefetch(first + bytes - 1, 1);
}

// For an array that is filled a little at each op, too slowly for the processor
// to see the pattern.
inline void PrefetchAfter(const void* last) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie past the array's end.
  __builtin_prefetch(
      reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(last) + 128), 1);
}

template <typename T>
void Prefetch(const PoolVector<T>& items) {
  Prefetch(items.data(), items.size() * sizeof(T));
}

// With its counts, which lie just before it.
template <typename T>
void Prefetch(const Shared<T>& shared) {
  constexpr size_t kCounts = 16;
  if (!shared) return;
  Prefetch(reinterpret_cast<const char*>(shared.get()) - kCounts,
           kCounts + sizeof(T));
}

}  // namespace nanhound

#endif  // NANHOUND_TRACER_BASE_POOL_H_
