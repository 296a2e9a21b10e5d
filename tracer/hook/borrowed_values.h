// From torch 2.10 on, a second reference to a tensor that Python holds takes
// the GIL, and so does giving it up. These lend tensors with no reference, so
// the tensors must outlive them. What is copied out of them is an ordinary
// tensor.
#ifndef NANHOUND_TRACER_HOOK_BORROWED_VALUES_H_
#define NANHOUND_TRACER_HOOK_BORROWED_VALUES_H_

#include <ATen/core/IListRef.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <cstdint>
#include <new>
#include <optional>
#include <tuple>
#include <vector>

#include "absl/types/span.h"
#include "tracer/ops/op_info.h"

namespace nanhound {

[[gnu::always_inline]] inline at::Tensor Borrow(c10::TensorImpl* tensor) {
  using Pointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  return at::Tensor(Pointer::reclaim(tensor));
}

class BorrowedTensors {
 public:
  // Each is a TensorImpl*, which Python gives as `Tensor._cdata`.
  BorrowedTensors(void* const* handles, int64_t count) {
    tensors_.reserve(count);
    for (int64_t i = 0; i < count; ++i)
      tensors_.push_back(Borrow(static_cast<c10::TensorImpl*>(handles[i])));
  }
  BorrowedTensors(const BorrowedTensors&) = delete;
  BorrowedTensors& operator=(const BorrowedTensors&) = delete;
  ~BorrowedTensors() {
    for (at::Tensor& tensor : tensors_) tensor.unsafeReleaseTensorImpl();
  }

  absl::Span<const at::Tensor> all() const { return tensors_; }

 private:
  std::vector<at::Tensor> tensors_;
};

// The boxed form of a short list of small numbers, such as a convolution's
// strides, which all calls share and no one may change. Null for any other
// list. Thread-safe.
const c10::IValue* SharedList(c10::IntArrayRef numbers);

// Boxed values, as an op's arguments or results. No one may keep a list of
// tensors from among them. Its code is not inlined: a small step calls ops of
// dozens of signatures, and copies for each would crowd the cache.
class BorrowedValues {
 public:
  static constexpr size_t kMost = 20;

  BorrowedValues() {}  // NOLINT(modernize-use-equals-default): it has a union.
  BorrowedValues(const BorrowedValues&) = delete;
  BorrowedValues& operator=(const BorrowedValues&) = delete;
  [[gnu::noinline]] ~BorrowedValues() {
    for (size_t i = 0; owned_ >> i != 0; ++i) {
      if (lists_ >> i & 1) GiveBack(values_[i]);
      if (owned_ >> i & 1) values_[i].~IValue();
    }
  }

  // NOLINTNEXTLINE(modernize-return-braced-init-list): braces make a list.
  Arguments all() const { return Arguments(&values_[0], size_); }

  template <typename Value>
  [[gnu::noinline]] void Add(const Value& value) {
    new (values_ + size_) c10::IValue(value);
    owned_ |= static_cast<uint32_t>(values_[size_].isPtrType()) << size_;
    ++size_;
  }
  [[gnu::noinline]] void Add(const at::Tensor& tensor) {
    new (values_ + size_++) c10::IValue(Borrow(tensor.unsafeGetTensorImpl()));
  }
  [[gnu::noinline]] void Add(const std::optional<at::Tensor>& tensor) {
    tensor ? Add(*tensor) : Add(std::nullopt);
  }
  [[gnu::noinline]] void Add(const c10::IntArrayRef& numbers) {
    const c10::IValue* shared = SharedList(numbers);
    shared ? Add(*shared) : Add<c10::IntArrayRef>(numbers);
  }
  [[gnu::noinline]] void Add(const c10::SymIntArrayRef& numbers) {
    const auto plain = c10::asIntArrayRefSlowOpt(numbers);
    plain ? Add(*plain) : Add<c10::SymIntArrayRef>(numbers);
  }
  void Add(const at::ITensorListRef& tensors) { AddList(tensors); }
  void Add(const at::TensorList& tensors) { AddList(tensors); }
  void Add(const std::vector<at::Tensor>& tensors) { AddList(tensors); }
  void Add(const absl::Span<const at::Tensor>& tensors) { AddList(tensors); }
  template <typename... Values>
  void Add(const std::tuple<Values...>& values) {
    static_assert(sizeof...(Values) <= kMost);
    std::apply([&](const auto&... value) { (Add(value), ...); }, values);
  }

 private:
  static_assert(kMost < 32);

  template <typename Tensors>
  void AddList(const Tensors& tensors) {
    c10::List<at::Tensor> list;
    list.reserve(tensors.size());
    for (const at::Tensor& tensor : tensors)
      list.push_back(Borrow(tensor.unsafeGetTensorImpl()));
    new (values_ + size_) c10::IValue(std::move(list));
    lists_ |= 1U << size_;
    owned_ |= 1U << size_++;
  }

  static void GiveBack(const c10::IValue& list) {
    for (const c10::IValue& item : list.toListRef())
      new (const_cast<c10::IValue*>(&item)) c10::IValue();
  }

  uint32_t size_ = 0;
  // A bit for each value: those that need their destructor, and the lists.
  uint32_t owned_ = 0;
  uint32_t lists_ = 0;
  union {
    c10::IValue values_[kMost];
  };
};

}  // namespace nanhound

#endif  // NANHOUND_TRACER_HOOK_BORROWED_VALUES_H_
