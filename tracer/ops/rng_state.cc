#include "tracer/ops/rng_state.h"

#include <ATen/Context.h>

#include <mutex>
#include <optional>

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
  generator.set_state(state);
}

}  // namespace nanhound
