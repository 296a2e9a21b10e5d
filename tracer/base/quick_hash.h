// For keys that are worked out at every op, where absl::HashOf is too slow.
#ifndef NANHOUND_TRACER_BASE_QUICK_HASH_H_
#define NANHOUND_TRACER_BASE_QUICK_HASH_H_

#include <cstdint>

#include "absl/numeric/int128.h"

namespace nanhound {

// The key of what `key` stands for, followed by two more words.
inline uint64_t Mix(uint64_t key, uint64_t first, uint64_t second = 0) {
  const absl::uint128 product =
      absl::uint128(key + first + 0xa0761d6478bd642f) *
      (second ^ 0x9e3779b97f4a7c15);
  return absl::Uint128High64(product) ^ absl::Uint128Low64(product);
}

struct AddressHash {
  uint64_t operator()(const void* address) const {
    return Mix(0, reinterpret_cast<uintptr_t>(address));
  }
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_BASE_QUICK_HASH_H_
