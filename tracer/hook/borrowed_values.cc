#include "tracer/hook/borrowed_values.h"

#include <array>
#include <atomic>

namespace nanhound {

// Boxing a list takes two allocations, and a convolution has four lists.
const c10::IValue* SharedList(c10::IntArrayRef numbers) {
  constexpr size_t kLongest = 3;
  constexpr int kBits = 4;
  constexpr int64_t kLeast = -4;
  // A list's place is a 1 followed by the bits of its numbers.
  static std::array<std::atomic<const c10::IValue*>, 2 << (kLongest * kBits)>
      lists;
  if (numbers.size() > kLongest) return nullptr;
  size_t place = 1;
  for (const int64_t number : numbers) {
    if (number < kLeast || number >= kLeast + (1 << kBits)) return nullptr;
    place = place << kBits | (number - kLeast);
  }
  const c10::IValue* list = lists[place];
  // Two threads may each make it, at no harm.
  if (list == nullptr) lists[place] = list = new c10::IValue(numbers);
  return list;
}

}  // namespace nanhound
