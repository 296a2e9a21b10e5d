#include "tracer/ops/rng_state.h"

#include <ATen/Context.h>

#include <mutex>
#include <optional>
#include <utility>

namespace nanhound {
namespace {

at::Generator GeneratorOf(Arguments arguments) {
  std::optional<c10::Device> device;
  for (const c10::IValue& argument : arguments) {
    if (argument.isGenerator() && argument.toGenerator().defined()) {
      return argument.toGenerator();
    }
    if (argument.isDevice()) device = argument.toDevice();
    ForEachTensor(argument, [&](const at::Tensor& tensor, int) {
      if (!device) device = tensor.device();
    });
  }
  const c10::Device where = device.value_or(c10::kCPU);
  if (!where.is_cpu() && !(where.is_cuda() && at::hasCUDA())) return {};
  return at::globalContext().defaultGenerator(where);
}

}  // namespace

at::Tensor GeneratorState(Arguments arguments) {
  at::Generator generator = GeneratorOf(arguments);
  if (!generator.defined()) return {};
  const std::lock_guard lock(generator.mutex());
  return generator.get_state();
}

void RewindGenerator(Arguments arguments, const at::Tensor& state) {
  at::Generator generator = GeneratorOf(arguments);
  const std::lock_guard lock(generator.mutex());
  if (generator.device().is_cuda()) {
    // A seed and an offset. Setting the seed, even to the same one, would make
    // cuDNN's RNNs draw their dropout state anew.
    const auto* words = static_cast<const uint64_t*>(state.const_data_ptr());
    if (words[0] == generator.current_seed()) {
      return generator.set_offset(words[1]);
    }
  }
  generator.set_state(state);
}

BorrowedGenerator::BorrowedGenerator(Stack arguments, const at::Tensor& state)
    : arguments_(std::move(arguments)) {
  if (!state.defined()) return;
  own_ = GeneratorState(arguments_);
  RewindGenerator(arguments_, state);
}

BorrowedGenerator::~BorrowedGenerator() {
  if (own_.defined()) RewindGenerator(arguments_, own_);
}

}  // namespace nanhound
