#include "tracer/step_log/call_table.h"

#include <bit>
#include <cstring>

#include "absl/hash/hash.h"
#include "tracer/tape/tensor_facts.h"

namespace nanhound {
namespace {

// The second word that a tensor mixes in has none of these bits.
enum ScalarKind : uint64_t {
  kNoneValue = 1 << 3,
  kWhole = 2 << 3,
  kTruth = 3 << 3,
  kReal = 4 << 3,
  kDeviceValue = 5 << 3,
  kText = 6 << 3,
  kNoTensor = 7 << 3,
  kWrappedNumber = 8 << 3,
};

}  // namespace

bool MixScalar(const c10::IValue& value, uint64_t* key) {
  if (value.isNone()) {
    *key = Mix(*key, 0, kNoneValue);
  } else if (value.isInt()) {
    *key = Mix(*key, value.toInt(), kWhole);
  } else if (value.isBool()) {
    *key = Mix(*key, value.toBool(), kTruth);
  } else if (value.isDouble()) {
    *key = Mix(*key, std::bit_cast<uint64_t>(value.toDouble()), kReal);
  } else if (value.isDevice()) {
    *key = Mix(*key, std::hash<c10::Device>()(value.toDevice()), kDeviceValue);
  } else if (value.isString()) {
    *key = Mix(*key, absl::HashOf(value.toStringRef()), kText);
  } else if (!value.isTensor()) {
    return false;
  } else if (const at::Tensor& number = value.toTensor(); !number.defined()) {
    *key = Mix(*key, 0, kNoTensor);
  } else if (IsPlain(number) && number.is_cpu() &&
             number.itemsize() == sizeof(uint64_t)) {
    uint64_t bits = 0;
    std::memcpy(&bits, number.const_data_ptr(), sizeof(bits));
    *key = Mix(Mix(*key, bits, kWrappedNumber),
               static_cast<int>(number.scalar_type()));
  } else {
    return false;
  }
  return true;
}

CallTable::CallTable()
    : placeholder_(at::detail::make_tensor<c10::TensorImpl>(
          c10::DispatchKeySet(c10::DispatchKey::CPU),
          caffe2::TypeMeta::Make<float>(), c10::Device(c10::kCPU))) {}

[[gnu::noinline]] uint32_t CallTable::Find(uint64_t key) const {
  const auto found = numbers_.find(key);
  return found == numbers_.end() ? kNone : found->second;
}

[[gnu::noinline]] uint32_t CallTable::Add(uint64_t key, const LogEntry& entry,
                                          Arguments arguments,
                                          absl::Span<const TensorUse> tensors,
                                          size_t results) {
  Call call{.entry = entry,
            .values = static_cast<uint32_t>(values_.size()),
            .arguments = static_cast<uint32_t>(tensors_.size())};
  call.results = call.arguments + tensors.size() - results;
  for (const c10::IValue& argument : arguments) {
    if (argument.isList() ||
        (argument.isTensor() && IsRealTensor(argument.toTensor()))) {
      values_.push_back(MapTensors(
          argument, [&](const at::Tensor&) { return placeholder_; }));
    } else {
      uint64_t unused = 0;
      values_.push_back(MixScalar(argument, &unused) ? argument
                                                     : c10::IValue());
    }
  }
  return Finish(key, call, tensors);
}

uint32_t CallTable::AddWithResults(uint64_t key, uint32_t call,
                                   absl::Span<const TensorUse> results) {
  const Call& known = calls_[call];
  Call whole = known;
  whole.arguments = tensors_.size();
  for (uint32_t i = known.arguments; i < known.results; ++i)
    tensors_.push_back(tensors_[i]);
  whole.results = tensors_.size();
  return Finish(key, whole, results);
}

uint32_t CallTable::Finish(uint64_t key, Call call,
                           absl::Span<const TensorUse> tensors) {
  for (const TensorUse& use : tensors) {
    const c10::TensorImpl& tensor = *use.tensor;
    tensors_.push_back({.offset = use.offset,
                        .dims = static_cast<uint32_t>(dims_.size()),
                        .device = tensor.device(),
                        .dtype = tensor.dtype().toScalarType(),
                        .rank = static_cast<uint8_t>(tensor.dim()),
                        .conjugate = tensor.is_conj(),
                        .negative = tensor.is_neg(),
                        .written = use.written});
    for (const c10::IntArrayRef dims : {tensor.sizes(), tensor.strides()})
      dims_.insert(dims_.end(), dims.begin(), dims.end());
  }
  call.end = tensors_.size();
  calls_.push_back(call);
  return numbers_[key] = calls_.size() - 1;
}

void CallTable::Clear() {
  numbers_.clear();
  calls_.clear();
  values_.clear();
  tensors_.clear();
  dims_.clear();
}

}  // namespace nanhound
